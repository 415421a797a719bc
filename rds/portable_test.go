//go:build !linux || gords_portable

package rds_test

import (
	"errors"
	"testing"

	"github.com/gords/gords/rds"
)

func TestWhatNeedsLinuxIsUnsupported(t *testing.T) {
	refused := func(config *rds.Config) {
		t.Helper()
		for _, address := range []string{"127.0.0.1:4000@0", ":0"} {
			_, err := config.Listen(address)
			wantError(t, err, errors.ErrUnsupported)
		}
		_, err := rds.NewNode("127.0.0.1@0", config)
		wantError(t, err, errors.ErrUnsupported)
	}
	for _, config := range []rds.Config{
		{Transport: rds.TransportRDMA}, {Shared: true}, {SharedGroup: "rds"}, {AttachOnly: true}, {AttachEmbedded: true},
	} {
		refused(&config)
	}
	t.Setenv("GORDS_ATTACH_ONLY", "1")
	refused(nil)
	_, err := rds.ListenFor(resolved(t, "127.0.0.1:4000"))
	wantError(t, err, errors.ErrUnsupported)
}
