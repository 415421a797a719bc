//go:build linux && !gords_portable

package rds

import (
	"testing"

	"github.com/gords/gords/internal/verbs"
)

// UseProvider is for the nodes of a test that does not run in parallel.
func UseProvider(t *testing.T, p verbs.Provider) {
	provider = p
	t.Cleanup(func() { provider = nil })
}
