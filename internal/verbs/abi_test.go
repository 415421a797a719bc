//go:build linux && !gords_portable

package verbs_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/testnet"
)

const realHeaders = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

var (
	structLine   = regexp.MustCompile(`^struct g_(\w+) \{( /\* whole \*/)?$`)
	fieldLine    = regexp.MustCompile(`^\t.*?(\w+)(?:\[\d+\])?;(?: /\* (\S+) \*/)?$`)
	constantLine = regexp.MustCompile(`^\tG_(\w+) = `)
)

func compile(t *testing.T, source string) (string, error) {
	t.Helper()
	cc := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-I.", "-xc", "-")
	cc.Stdin = strings.NewReader(source)
	output, err := cc.CombinedOutput()
	return string(output), err
}

// layoutClaims turns each declaration of abi.h into an expression in C.
func layoutClaims(t *testing.T) (claims []string) {
	t.Helper()
	header, err := os.ReadFile("abi.h")
	if err != nil {
		t.Fatal(err)
	}
	var name string
	for line := range strings.SplitSeq(string(header), "\n") {
		start, field, constant := structLine.FindStringSubmatch(line), fieldLine.FindStringSubmatch(line), constantLine.FindStringSubmatch(line)
		switch {
		case start != nil:
			relation := "<="
			if name = start[1]; start[2] != "" {
				relation = "=="
			}
			claims = append(claims, fmt.Sprintf("sizeof(struct g_%s) %s sizeof(struct %[1]s)", name, relation))
		case constant != nil:
			claims = append(claims, fmt.Sprintf("(int)G_%s == (int)%[1]s", constant[1]))
		case field != nil && !strings.HasPrefix(field[1], "pad"):
			ours, theirs := field[1], field[2]
			if theirs == "" {
				theirs = ours
			}
			claims = append(claims,
				fmt.Sprintf("offsetof(struct g_%s, %s) == offsetof(struct %[1]s, %[3]s)", name, ours, theirs),
				fmt.Sprintf("sizeof(((struct g_%s *)0)->%s) == sizeof(((struct %[1]s *)0)->%[3]s)", name, ours, theirs))
		case field == nil && strings.HasPrefix(line, "\t"):
			t.Errorf("abi.h has a line that is not checked: %q", line)
		}
	}
	return claims
}

func TestLayoutsMatchRDMACore(t *testing.T) {
	if output, err := compile(t, realHeaders); err != nil {
		testnet.Skip(t, "needs cc, libibverbs-dev and librdmacm-dev: %v\n%s", err, output)
	}
	claims := layoutClaims(t)
	for name, value := range map[string]uint32{
		"IBV_WR_RDMA_WRITE": uint32(verbs.OpWrite), "IBV_WR_SEND": uint32(verbs.OpSend), "IBV_WR_RDMA_READ": uint32(verbs.OpRead),
		"IBV_SEND_SIGNALED": uint32(verbs.Signaled), "IBV_SEND_SOLICITED": uint32(verbs.Solicited),
		"IBV_WR_SEND_WITH_IMM": uint32(verbs.OpSendImmediate), "IBV_SEND_INLINE": uint32(verbs.Inline),
		"IBV_ACCESS_LOCAL_WRITE":   uint32(verbs.LocalWrite),
		"IBV_ACCESS_REMOTE_WRITE":  uint32(verbs.RemoteWrite),
		"IBV_ACCESS_REMOTE_READ":   uint32(verbs.RemoteRead),
		"IBV_ACCESS_MW_BIND":       uint32(verbs.Bindable),
		"IBV_EVENT_CQ_ERR":         uint32(verbs.CQOverrun),
		"IBV_EVENT_QP_FATAL":       uint32(verbs.QPFatal),
		"IBV_EVENT_QP_REQ_ERR":     uint32(verbs.QPBadRequest),
		"IBV_EVENT_QP_ACCESS_ERR":  uint32(verbs.QPBadAccess),
		"IBV_EVENT_DEVICE_FATAL":   uint32(verbs.DeviceFatal),
		"IBV_EVENT_PORT_ACTIVE":    uint32(verbs.PortUp),
		"IBV_EVENT_PORT_ERR":       uint32(verbs.PortDown),
		"IBV_WC_SUCCESS":           uint32(verbs.Success),
		"IBV_WC_LOC_LEN_ERR":       uint32(verbs.LocalLength),
		"IBV_WC_LOC_PROT_ERR":      uint32(verbs.LocalProtection),
		"IBV_WC_WR_FLUSH_ERR":      uint32(verbs.Flushed),
		"IBV_WC_REM_INV_REQ_ERR":   uint32(verbs.RemoteInvalid),
		"IBV_WC_REM_ACCESS_ERR":    uint32(verbs.RemoteAccess),
		"IBV_WC_REM_OP_ERR":        uint32(verbs.RemoteOperation),
		"IBV_WC_RETRY_EXC_ERR":     uint32(verbs.RetriesExceeded),
		"IBV_WC_RNR_RETRY_EXC_ERR": uint32(verbs.ReceiverNotReady),
	} {
		claims = append(claims, fmt.Sprintf("%s == %d", name, value))
	}
	var source strings.Builder
	source.WriteString(realHeaders + "#include \"abi.h\"\n")
	for _, claim := range claims {
		fmt.Fprintf(&source, "_Static_assert(%s, %[1]q);\n", claim)
	}
	if output, err := compile(t, source.String()); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	t.Logf("%d sizes, offsets and values compared", len(claims))
}
