package stats

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const linesPerSecond = 20

// Log counts and drops the lines that come too fast. Its logger must not block,
// so that it may be called under any lock.
type Log struct {
	Logger   *zap.Logger
	Counters *Counters

	mu     sync.Mutex
	second time.Time
	lines  int
}

func (l *Log) Warn(message string, fields ...zap.Field) { l.write(zap.WarnLevel, message, fields) }

func (l *Log) Info(message string, fields ...zap.Field) { l.write(zap.InfoLevel, message, fields) }

func (l *Log) Debug(message string, fields ...zap.Field) { l.write(zap.DebugLevel, message, fields) }

func (l *Log) write(level zapcore.Level, message string, fields []zap.Field) {
	if line := l.Logger.Check(level, message); line != nil && l.admit() {
		line.Write(fields...)
	}
}

func (l *Log) admit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := time.Now(); now.Sub(l.second) >= time.Second {
		l.second, l.lines = now, 0
	}
	if l.lines++; l.lines > linesPerSecond {
		l.Counters.Inc(LogSuppressed)
	}
	return l.lines <= linesPerSecond
}
