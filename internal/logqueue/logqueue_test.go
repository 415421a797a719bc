package logqueue

import (
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func logTo(w io.Writer) (*zap.Logger, *Queue) {
	encoder := zapcore.NewJSONEncoder(zapcore.EncoderConfig{MessageKey: "m"})
	return Wrap(zap.New(zapcore.NewCore(encoder, zapcore.AddSync(w), zap.InfoLevel)))
}

func TestStalledLogDelaysNobodyAndIsToldWhatItMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var written []string
		resume := make(chan struct{})
		logger, q := logTo(writerFunc(func(p []byte) (int, error) {
			<-resume
			written = append(written, strings.TrimSpace(string(p)))
			return len(p), nil
		}))
		logger.Info("first")
		synctest.Wait()
		derived, same := Wrap(logger.With(zap.Int("k", 1)))
		for i := range capacity + 7 {
			derived.Info("more", zap.Int("i", i))
			derived.Debug("not wanted")
		}
		if q.Flush(); same != q || q.Dropped() != 7 {
			t.Errorf("%d lines were dropped; the queue is shared: %v", q.Dropped(), same == q)
		}

		close(resume)
		q.Flush()
		if len(written) != capacity+2 || written[2] != `{"m":"more","k":1,"i":1}` || !strings.HasSuffix(written[capacity+1], `"lines":7}`) {
			t.Errorf("%d lines were written: %q ... %q", len(written), written[:3], written[len(written)-1])
		}
	})
}

func TestLinesThatCannotBeWrittenAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logger, q := logTo(writerFunc(func([]byte) (int, error) { return 0, syscall.EPIPE }))
		logger.Info("one")
		logger.Warn("two")
		if q.Flush(); q.Dropped() != 2 {
			t.Errorf("%d lines were counted", q.Dropped())
		}
	})
}
