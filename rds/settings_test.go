package rds_test

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"os/user"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/sys"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func listenAndClose(config rds.Config, ip netip.Addr, attach bool) error {
	var s *rds.Socket
	var err error
	if attach {
		s, err = config.Attach(rds.Addr{IP: ip})
	} else {
		s, err = config.Listen(ip.String() + ":0")
	}
	if s == nil {
		return err
	}
	return s.Close()
}

func TestEverySettingHoldsOrListenFails(t *testing.T) {
	testnet.NeedLinux(t, "attaching")
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	ip, secure := ips[0], testcert.New(t).Config(ips[0])
	embeddedHost(t, ip, nil)
	differing := map[string]rds.Config{
		"Transport": {Transport: rds.TransportTCP}, "Port": {Port: 20001}, "Paths": {Paths: 2}, "Logger": {Logger: zap.NewNop()},
		"PeerTimeout": {PeerTimeout: time.Second}, "Spin": {Spin: -1}, "BusyPoll": {BusyPoll: true}, "BurstGap": {BurstGap: time.Second},
		"Allow": {Allow: only(ip)}, "TLS": {TLS: secure}, "Plaintext": {TLS: secure, Plaintext: only(ip)},
		"VerifyPeer": {TLS: secure, VerifyPeer: func(netip.Addr, *x509.Certificate) error { return nil }},
		"MaxPeers":   {MaxPeers: 5}, "MaxHandshakes": {MaxHandshakes: 5}, "MaxRegions": {MaxRegions: 5}, "MaxPinnedBytes": {MaxPinnedBytes: 5},
		"LazyInvalidation": {LazyInvalidation: true}, "RDMASendSlots": {RDMASendSlots: 5}, "RDMARecvSlots": {RDMARecvSlots: 5},
		"Shared": {Shared: true}, "SharedGroup": {SharedGroup: "5"}, "SharedDir": {Shared: true, SharedDir: t.TempDir()}, "MaxAttached": {MaxAttached: 5},
	}
	ofSocket := []string{"AttachEmbedded", "AttachOnly", "Reattach", "RefuseClients"}
	ofProcess := []string{"Logger", "Spin", "BusyPoll", "BurstGap"}
	for field := range reflect.TypeFor[rds.Config]().Fields() {
		config, listed := differing[field.Name]
		if slices.Contains(ofSocket, field.Name) {
			continue
		}
		if !listed {
			t.Fatalf("Config.%s is new; say here what a second Listen does with it", field.Name)
		}
		if field.Name == "Port" { // which names another node, unless the address does
			_, err := config.Listen(fmt.Sprintf("%v:0@%d", ip, rds.DefaultPort))
			wantError(t, err, syscall.EADDRINUSE)
			continue
		}
		wantError(t, listenAndClose(config, ip, false), syscall.EADDRINUSE)
		config.AttachEmbedded = true
		if slices.Contains(ofProcess, field.Name) {
			must(t, listenAndClose(config, ip, true))
		} else {
			wantError(t, listenAndClose(config, ip, true), syscall.EADDRINUSE)
		}
	}
	err := listenAndClose(rds.Config{MaxPeers: 5}, ip, false)
	if !strings.Contains(err.Error(), "Config.MaxPeers cannot apply, because the address has a node already: it is 5 here, and 16384 there") {
		t.Errorf("got %v", err)
	}
}

func TestListenSharesANodeWhoseSettingsMeanTheSame(t *testing.T) {
	testnet.NeedLinux(t, "attaching")
	t.Parallel()
	ip := testnet.Addr(t)
	group, err := user.LookupGroupId("0")
	must(t, err)
	var many []netip.Prefix // more than a greeting has room for
	for i := range 1000 {
		many = append(many, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 1}), 24))
	}
	embeddedHost(t, ip, &rds.Config{Allow: many, Spin: -1, Shared: true, SharedGroup: "0"})
	reordered := slices.Concat(many[1:], many[:5], []netip.Prefix{many[0].Masked()})
	for _, attach := range []bool{false, true} {
		must(t, listenAndClose(rds.Config{
			Allow: reordered, Spin: -5, Shared: true, SharedGroup: group.Name,
			Transport: rds.TransportAuto, Port: rds.DefaultPort, Paths: 1, PeerTimeout: 10 * time.Second, MaxRegions: 2048,
		}, ip, attach))
		wantError(t, listenAndClose(rds.Config{Allow: many[:999]}, ip, attach), syscall.EADDRINUSE)
	}
}

func TestListenSharesANodeOnlyWithItsOwnTLS(t *testing.T) {
	t.Parallel()
	ip, ca, stranger := testnet.Addr(t), testcert.New(t), testcert.New(t)
	verifier := func(err error) func(tls.ConnectionState) error { return func(tls.ConnectionState) error { return err } }
	verifiers := []func(tls.ConnectionState) error{}
	for _, err := range []error{nil, os.ErrPermission} {
		verifiers = append(verifiers, verifier(err))
	}
	own := ca.Config(ip)
	own.VerifyConnection = verifiers[0]
	embeddedHost(t, ip, &rds.Config{TLS: own, Plaintext: only(ip), Shared: !sys.Portable})
	changed := func(change func(*tls.Config)) rds.Config {
		config := own.Clone()
		change(config)
		return rds.Config{TLS: config, Plaintext: only(ip)}
	}
	equal := changed(func(c *tls.Config) { c.RootCAs, c.ClientCAs = c.RootCAs.Clone(), c.RootCAs })
	must(t, listenAndClose(equal, ip, false))
	for _, config := range []rds.Config{
		{TLS: own},
		changed(func(c *tls.Config) { c.RootCAs = stranger.Config(ip).RootCAs }),
		changed(func(c *tls.Config) { c.ClientCAs = stranger.Config(ip).RootCAs }),
		changed(func(c *tls.Config) { c.Certificates = ca.Config(ip).Certificates }),
		changed(func(c *tls.Config) { c.VerifyConnection = verifiers[1] }),
		changed(func(c *tls.Config) { c.CurvePreferences = []tls.CurveID{tls.CurveP384} }),
	} {
		wantError(t, listenAndClose(config, ip, false), syscall.EADDRINUSE)
	}
	if !sys.Portable {
		wantError(t, listenAndClose(equal, ip, true), syscall.EADDRINUSE)
	}
}

func TestASharedAddressChangesHandsOnlyWithItsAllowList(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	first := daemonHost(t, ip, &rds.Config{Allow: only(ip)})
	must(t, first.socket().Close())
	must(t, first.node.Close())
	wantError(t, listenAndClose(rds.Config{Allow: only(ip)}, ip, false), syscall.ENETDOWN)
	wantError(t, listenAndClose(rds.Config{Shared: true}, ip, false), syscall.ENETDOWN)
	must(t, listenAndClose(rds.Config{Shared: true, Allow: only(ip)}, ip, false))
}

func TestAControlDirectoryLeavesAddressesToRdsd(t *testing.T) {
	testnet.NeedLinux(t, "attaching")
	ip := testnet.Addr(t)
	dir := t.TempDir()
	t.Setenv("GORDS_CONTROL_DIR", dir)
	err := listenAndClose(rds.Config{}, ip, false)
	wantError(t, err, syscall.ENETDOWN)
	if !strings.Contains(err.Error(), dir) {
		t.Errorf("%v does not name the directory", err)
	}
	_, err = rds.NewNode(ip.String(), nil)
	wantError(t, err, syscall.ENETDOWN)
	t.Setenv("GORDS_ATTACH_ONLY", "0")
	must(t, listenAndClose(rds.Config{}, ip, false))
}

func TestOnlyWarningsReachTheStandardLogWithNoLogger(t *testing.T) {
	var lines strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&lines)
	ips := testnet.Addrs(t, 2)
	testnet.NeedLinux(t, "the control socket")
	squatter, err := net.Listen("unix", "@gords/node/"+netip.AddrPortFrom(ips[0], rds.DefaultPort).String())
	must(t, err)
	defer squatter.Close()
	hosts := []*host{embeddedHost(t, ips[0], &rds.Config{Transport: rds.TransportTCP}), embeddedHost(t, ips[1], &rds.Config{Transport: rds.TransportTCP})}
	from, to := hosts[0].socket(), hosts[1].socket()
	send(t, from, to.Addr(), nil)
	must(t, from.Flush(patient(t)))
	for _, h := range hosts {
		must(t, h.node.Close())
	}
	if got := lines.String(); strings.Count(got, "\n") != 1 || !strings.Contains(got, "gords: rds-info cannot reach this node") {
		t.Errorf("the log has %q", got)
	}
}

func TestASettingThatWouldNotHoldIsNamedWithItsFlag(t *testing.T) {
	ip := testnet.Addr(t)
	node, err := rds.NewNode(ip.String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	err = listenAndClose(rds.Config{Paths: 2}, ip, false)
	if err == nil || !strings.Contains(err.Error(), "Config.Paths (--paths) cannot apply") {
		t.Errorf("got %v, want the field and its flag", err)
	}
}
