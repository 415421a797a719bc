package stats

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const linesPerSecond = 20

// Log counts and drops the lines that repeat a message too fast. Its logger must
// not block, so that it may be called under any lock.
type Log struct {
	Logger   *zap.Logger
	Counters *Counters

	once    sync.Once // a sampler takes 450 KB, which a node that logs nothing is spared
	sampled *zap.Logger
}

// Warn is for what the program's owner must act on, and is heard even if no logger is set.
func (l *Log) Warn(message string, fields ...zap.Field) { l.write(zap.WarnLevel, message, fields) }

func (l *Log) Info(message string, fields ...zap.Field) { l.write(zap.InfoLevel, message, fields) }

func (l *Log) Debug(message string, fields ...zap.Field) { l.write(zap.DebugLevel, message, fields) }

func (l *Log) write(level zapcore.Level, message string, fields []zap.Field) {
	if !l.Logger.Core().Enabled(level) {
		return
	}
	l.once.Do(func() {
		l.sampled = l.Logger.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
			return zapcore.NewSamplerWithOptions(core, time.Second, linesPerSecond, 0, zapcore.SamplerHook(l.count))
		}))
	})
	l.sampled.Log(level, message, fields...)
}

func (l *Log) count(_ zapcore.Entry, decision zapcore.SamplingDecision) {
	if decision&zapcore.LogDropped != 0 {
		l.Counters.Inc(LogSuppressed)
	}
}
