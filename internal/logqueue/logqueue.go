// Package logqueue keeps a slow, full or broken log from delaying its callers.
// Lines wait in a bounded queue, and those that do not fit or cannot be written
// are dropped and counted.
package logqueue

import (
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const (
	capacity = 1024
	// flushPatience is how long Flush waits for a log that may never take a line.
	flushPatience = time.Second
)

// Queue holds the lines of a logger, and of those derived from it. It has a
// goroutine only while it holds any.
type Queue struct {
	dropped atomic.Uint64

	mu    sync.Mutex
	lines []line
	// unreported counts the dropped lines that the log has not been told of.
	unreported uint64
	// emptied is nil unless the goroutine runs, and closes when it ends.
	emptied chan struct{}
}

type line struct {
	to     zapcore.Core
	entry  zapcore.Entry
	fields []zapcore.Field
}

// Wrap returns a logger whose calls never wait for the given one. Nil stands for
// one that passes warnings and errors to package log. Fields are encoded later, so
// what they point to must not change. A logger that Wrap made is returned as it
// is, with its queue.
func Wrap(logger *zap.Logger) (*zap.Logger, *Queue) {
	if logger == nil {
		logger = standard
	}
	if c, ok := logger.Core().(core); ok {
		return logger, c.queue
	}
	q := new(Queue)
	return logger.WithOptions(zap.WrapCore(func(inner zapcore.Core) zapcore.Core { return core{inner, q} })), q
}

// standard writes warnings and errors to package log, which a program may have redirected.
var standard = zap.New(zapcore.NewCore(
	zapcore.NewConsoleEncoder(zapcore.EncoderConfig{NameKey: "name", MessageKey: "message", ConsoleSeparator: ": "}),
	zapcore.AddSync(logWriter{}), zap.WarnLevel)).Named("gords")

type logWriter struct{}

func (logWriter) Write(line []byte) (int, error) { return len(line), log.Output(0, string(line)) }

// Dropped returns the number of lines that were lost.
func (q *Queue) Dropped() uint64 { return q.dropped.Load() }

// Flush waits until the queued lines are written, but for a second at most.
func (q *Queue) Flush() {
	q.mu.Lock()
	emptied := q.emptied
	q.mu.Unlock()
	if emptied != nil {
		select {
		case <-emptied:
		case <-time.After(flushPatience):
		}
	}
}

func (q *Queue) add(l line) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == capacity {
		q.dropped.Add(1)
		q.unreported++
		return
	}
	q.lines = append(q.lines, l)
	if q.emptied == nil {
		q.emptied = make(chan struct{})
		go q.run()
	}
}

func (q *Queue) run() {
	for {
		q.mu.Lock()
		lines, lost := q.lines, q.unreported
		q.lines, q.unreported = nil, 0
		if lines == nil {
			close(q.emptied)
			q.emptied = nil
			q.mu.Unlock()
			return
		}
		q.mu.Unlock()
		if lost > 0 {
			notice := zapcore.Entry{Level: zap.WarnLevel, Time: time.Now(), Message: "lines were dropped, because the log is too slow"}
			lines = append(lines, line{lines[0].to, notice, []zapcore.Field{zap.Uint64("lines", lost)}})
		}
		for _, l := range lines {
			if checked := l.to.Check(l.entry, nil); checked != nil {
				checked.ErrorOutput = zapcore.AddSync(failures{q})
				checked.Write(l.fields...)
			}
		}
	}
}

// failures takes the report that zap makes of each line that it could not write.
type failures struct{ queue *Queue }

func (f failures) Write(report []byte) (int, error) {
	f.queue.dropped.Add(1)
	return len(report), nil
}

type core struct {
	inner zapcore.Core
	queue *Queue
}

func (c core) Enabled(level zapcore.Level) bool { return c.inner.Enabled(level) }

func (c core) With(fields []zapcore.Field) zapcore.Core { return core{c.inner.With(fields), c.queue} }

func (c core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c core) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	c.queue.add(line{c.inner, entry, slices.Clone(fields)})
	return nil
}

func (c core) Sync() error {
	c.queue.Flush()
	return nil
}
