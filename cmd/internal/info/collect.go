//go:build linux && !gords_portable

// Package info gathers a report on all RDS stacks in a network namespace, gords nodes
// and the kernel alike, and shows it as tables, JSON or a live screen.
package info

import (
	"context"
	"slices"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
)

// Collect asks all nodes at once, and the kernel if its RDS is loaded. A node
// that does not answer is listed with its status, and is no error.
func Collect(ctx context.Context, q report.Query) (*report.Report, error) {
	nodes, err := control.Discover()
	if err != nil {
		return nil, err
	}
	r := report.New(q)
	r.Ask(ctx, slices.DeleteFunc(nodes, func(n control.Node) bool { return q.OnlyKernel || !q.Covers(n.Addr.Addr()) }))
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if afrds.Loaded() {
		addKernel(r)
	}
	r.Diagnose()
	for i := range r.Findings {
		r.Findings[i].Text = cli.OwnNames(r.Findings[i].Text)
	}
	return r, nil
}
