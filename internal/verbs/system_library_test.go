//go:build linux && !gords_portable && cgo

package verbs

import (
	"errors"
	"strings"
	"testing"
)

func TestMissingLibraryIsNamedWithItsRemedy(t *testing.T) {
	_, err := load(0, "libgords-absent.so.1")
	if !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), "libgords-absent.so.1") ||
		!strings.Contains(err.Error(), "install rdma-core") {
		t.Errorf("got %v", err)
	}
}
