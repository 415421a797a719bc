package compat

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// offerRegion sends itself a region that is aligned for atomics, which the release lacks.
const offerRegion = `
import ctypes, socket, struct, sys
RDS_CMSG_RDMA_MAP, word = 3, ctypes.c_uint64()
s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
s.bind((sys.argv[1], 4000))
s.sendmsg([b"offer"], [(socket.SOL_RDS, RDS_CMSG_RDMA_MAP, struct.pack("4Q", ctypes.addressof(word), 8, 0, 0))], 0, s.getsockname())
data, control, _, _ = s.recvmsg(100, 100)
print(data.decode(), len(control))
`

// checkRun attaches a program under today's rds-run to the released rdsd.
func checkRun(t *testing.T, released, current build) {
	runIn(t, "../..", "go", "build", "-buildvcs=false", "-o", string(current)+"/", "./cmd/rds-run")
	ip, script := testnet.Addr(t), filepath.Join(t.TempDir(), "offer.py")
	check(t, os.WriteFile(script, []byte(offerRegion), 0o600))
	released.startDaemon(t, ip, "")
	if got := current.start(t, "rds-run python3 "+script+" "+ip.String()).succeed(t); got != "offer 1\n" {
		t.Errorf("the program printed %q", got)
	}
}
