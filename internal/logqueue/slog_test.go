package logqueue

import (
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

func TestSlogGetsLevelsAndAttributes(t *testing.T) { synctest.Test(t, slogGetsLevelsAndAttributes) }

func slogGetsLevelsAndAttributes(t *testing.T) {
	var out strings.Builder
	to := slog.New(slog.NewTextHandler(&out, nil))
	logger, queue := Wrap(Slog(to))
	logger = logger.With(zap.String("node", "10.0.0.1"))
	logger.Debug("hidden")
	logger.Info("link up", zap.Uint8("tos", 4), zap.Duration("after", time.Second))
	logger.Warn("refused", zap.Error(errors.New("a\nb")))
	logger.Error("failed")
	queue.Flush()
	want := `level=INFO msg="link up" node=10.0.0.1 tos=4 after=1s
level=WARN msg=refused node=10.0.0.1 error="a\nb"
level=ERROR msg=failed node=10.0.0.1
`
	if got := regexp.MustCompile(`time=\S+ `).ReplaceAllString(out.String(), ""); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	if !Same(Slog(to), Slog(to)) || Same(Slog(to), Slog(slog.Default())) || Same(Slog(to), zap.NewNop()) || Same(Slog(to), nil) {
		t.Error("loggers are the same if, and only if, they write to the same place")
	}
}
