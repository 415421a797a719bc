package logqueue

import (
	"context"
	"log/slog"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Slog returns a logger that writes to one of log/slog.
func Slog(to *slog.Logger) *zap.Logger { return zap.New(slogCore{to}) }

// Same reports whether two loggers, which may be nil, are one, or were made by [Slog] of one.
func Same(a, b *zap.Logger) bool {
	if a == nil || b == nil || a == b {
		return a == b
	}
	core, ok := a.Core().(slogCore)
	return ok && b.Core() == zapcore.Core(core)
}

type slogCore struct{ to *slog.Logger }

// slogLevel relies on both packages having Info at 0, with one step of zap's for four of slog's.
func slogLevel(level zapcore.Level) slog.Level { return slog.Level(level) * slog.LevelWarn }

func (c slogCore) Enabled(level zapcore.Level) bool {
	return c.to.Enabled(context.Background(), slogLevel(level))
}

func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	return slogCore{slog.New(c.to.Handler().WithAttrs(attributes(fields)))}
}

func (c slogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

// Write keeps the entry's own time, since the line may have waited in a queue.
func (c slogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	record := slog.NewRecord(entry.Time, slogLevel(entry.Level), entry.Message, 0)
	record.AddAttrs(attributes(fields)...)
	return c.to.Handler().Handle(context.Background(), record)
}

func (slogCore) Sync() error { return nil }

func attributes(fields []zapcore.Field) (all []slog.Attr) {
	for _, field := range fields {
		encoded := zapcore.NewMapObjectEncoder() // one for each, to keep their order
		field.AddTo(encoded)
		for key, value := range encoded.Fields {
			all = append(all, slog.Any(key, value))
		}
	}
	return all
}
