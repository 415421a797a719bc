//go:build linux && !gords_portable

package tcp_test

import (
	"os"
	"testing"

	"github.com/gords/gords/rds/tcp"
)

func TestASystemThatCannotTellWhatIsUnconfirmedConfirmsNothing(t *testing.T) {
	_, near, _ := connect(t)
	noSocket, err := os.Open(os.DevNull)
	must(t, err)
	defer noSocket.Close()
	if blind := tcp.LinkOn(int(noSocket.Fd())); blind.State().Measured || !near.State().Measured {
		t.Errorf("without the call the state is %+v, and with it %+v", blind.State(), near.State())
	}
}
