package rds

import (
	"cmp"
	"log/slog"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/logqueue"
)

// LogTo returns a value for [Config.Logger], or for that of package call, that passes each line to
// a logger of log/slog, with its level and attributes. Nil stands for [slog.Default] as it is now.
//
//	config := rds.Config{Logger: rds.LogTo(slog.Default())}
//
// Two results for the same logger agree, where sockets share a node.
func LogTo(logger *slog.Logger) *zap.Logger { return logqueue.Slog(cmp.Or(logger, slog.Default())) }
