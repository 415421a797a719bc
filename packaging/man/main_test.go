package main

import (
	"strings"
	"testing"
)

func TestTablesAndLinksBecomeText(t *testing.T) {
	const page = "# rds-info\r\n\r\nSee [the keys](security.md#tls) and [`rds-ping`](rds-ping.md).\r\n\r\n" +
		"| Flag | Default | Meaning |\r\n|---|---|---|\r\n| `-t a\\|b` | none | Chooses. |\r\n\r\n```go\r\nlist[i](x)\r\n```\r\n"
	roff := string(manual{packaged: true}.convert("rds-info", page))
	for _, want := range []string{
		".TH gords-info 1", `the keys (\fBgords-security\fP(7))`, `and \fBgords-ping\fP(1)`,
		".TP\n\\fB-t a|b\\fR\nChooses. Default: none.", "list[i](x)",
	} {
		if !strings.Contains(roff, want) {
			t.Errorf("no %q in\n%s", want, roff)
		}
	}
}
