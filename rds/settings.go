package rds

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/logqueue"
	"github.com/gords/gords/internal/syserr"
)

// Whether a Config holds on a node that runs already. A field of Config is a setting
// of the node, and is compared, unless it is listed here.

var (
	// socketFields apply to one call of Listen.
	socketFields = []string{"AttachEmbedded", "AttachOnly", "Reattach", "RefuseClients"}
	// processFields say nothing about a node in another process.
	processFields = []string{"Logger", "Spin", "BusyPoll", "BurstGap"}
)

// withDefaults returns a copy in which each number has the value that will apply.
func (c *Config) withDefaults() *Config {
	d := *c
	d.Transport = cmp.Or(c.Transport, TransportAuto)
	d.Port = cmp.Or(c.Port, DefaultPort)
	d.Paths = cmp.Or(c.Paths, 1)
	d.PeerTimeout = cmp.Or(c.PeerTimeout, 10*time.Second)
	d.Spin = cmp.Or(c.Spin, defaultSpin())
	d.BurstGap = cmp.Or(c.BurstGap, 5*time.Microsecond)
	d.MaxPeers = cmp.Or(c.MaxPeers, 16384)
	d.MaxHandshakes = cmp.Or(c.MaxHandshakes, 1024)
	d.MaxRegions = cmp.Or(c.MaxRegions, 2048)
	d.MaxPinnedBytes = cmp.Or(c.MaxPinnedBytes, 2<<30)
	d.RDMASendSlots = cmp.Or(c.RDMASendSlots, 128)
	d.RDMARecvSlots = cmp.Or(c.RDMARecvSlots, 128)
	d.MaxAttached = cmp.Or(c.MaxAttached, 1024)
	return &d
}

// defaultSpin is never on Windows, where a spin would last until its clock ticks, up to 16 ms later.
func defaultSpin() time.Duration {
	if runtime.GOOS == "windows" {
		return -1
	}
	return pace.DefaultSpin
}

// settings spells the node's fields that are set, so that those which mean the same are equal.
func (c *Config) settings(without ...string) control.Settings {
	plain := *c
	plain.Spin = max(c.Spin, -1)
	if c.Transport == TransportAuto {
		plain.Transport = ""
	}
	if groups, _ := c.sharedGroups(); groups != nil { // an unknown one keeps its name
		plain.SharedGroup = fmt.Sprint(groups[0])
	}
	if dir, err := filepath.Abs(c.SharedDir); c.SharedDir != "" && err == nil {
		plain.SharedDir = dir
	}
	all := control.Settings{}
	for field, value := range reflect.ValueOf(plain).Fields() {
		if value.IsZero() || slices.Contains(socketFields, field.Name) || slices.Contains(without, field.Name) {
			continue
		}
		if text := spell(value); text != "" {
			all[field.Name] = text
		}
	}
	if c.TLS != nil { // that there are no exceptions is a setting too
		all["Plaintext"] = cmp.Or(all["Plaintext"], "empty")
	}
	return all
}

// spell keeps each text short, since the greeting of the control socket has them all.
func spell(value reflect.Value) string {
	const longest = 120
	var text string
	switch prefixes, isList := reflect.TypeAssert[[]netip.Prefix](value); {
	case value.Kind() == reflect.Pointer || value.Kind() == reflect.Func:
		return "set"
	case !isList:
		text = fmt.Sprint(value)
	case len(prefixes) > 0:
		set := map[netip.Prefix]bool{}
		for _, prefix := range prefixes {
			set[prefix.Masked()] = true
		}
		text = fmt.Sprint(slices.SortedFunc(maps.Keys(set), netip.Prefix.Compare))
	}
	if len(text) > longest {
		return fmt.Sprintf("%.40s... (SHA-256 %x)", text, sha256.Sum256([]byte(text)))
	}
	return text
}

// flagOf has, for the fields that the commands pass to Listen, the flag that sets each.
var flagOf = map[string]string{
	"Transport": "--transport", "Port": "--node-port", "Paths": "--paths", "BusyPoll": "--busy-poll", "LazyInvalidation": "--lazy-invalidation",
	"Allow": "--allow", "TLS": "--tls-cert", "VerifyPeer": "--tls-names", "Plaintext": "--plaintext",
}

func errDiffers(field, difference string) error {
	if flag := flagOf[field]; flag != "" {
		field += " (" + flag + ")"
	}
	return syserr.Errorf(syscall.EADDRINUSE, "Config.%s cannot apply, because the address has a node already: %s; "+
		"leave the setting out here, and give it where that node is started", field, difference)
}

// checkSettings returns an error unless a node has all that is wanted.
func checkSettings(wanted, node control.Settings) error {
	if wanted["TLS"] != "" && node["TLS"] != "" {
		return errDiffers("TLS", "that node is in another process, and has TLS settings of its own")
	}
	for _, field := range slices.Sorted(maps.Keys(wanted)) {
		if wanted[field] != node[field] {
			return errDiffers(field, fmt.Sprintf("it is %s here, and %s there", wanted[field], control.Printable(cmp.Or(node[field], "not set"))))
		}
	}
	return nil
}

// checkSharing is checkSettings for a node of this process.
func (c *Config) checkSharing(n *Node) error {
	switch {
	case c.Logger != nil && !logqueue.Same(c.Logger, n.config.Logger):
		return errDiffers("Logger", "the node logs elsewhere")
	case c.TLS != nil && (n.tls == nil || !sameTLS(c.TLS, n.tls.current.Load())):
		return errDiffers("TLS", "the node has none, or other certificates, authorities or callbacks")
	case c.VerifyPeer != nil && closure(reflect.ValueOf(&c.VerifyPeer).Elem()) != closure(reflect.ValueOf(&n.config.VerifyPeer).Elem()):
		return errDiffers("VerifyPeer", "the node has none, or another")
	case c.TLS != nil && c.VerifyPeer == nil && n.config.VerifyPeer != nil:
		return errDiffers("TLS", "the node has VerifyPeer, and so accepts certificates that do not name their peer's address")
	}
	return checkSettings(c.settings("Logger", "TLS"), n.settings)
}

// maySucceed reports whether a node with c may take the address of one that had
// those settings: it must serve the same programs, and keep out the same peers.
func (c *Config) maySucceed(node control.Settings) bool {
	own := c.settings()
	return !slices.ContainsFunc([]string{"Shared", "Allow", "TLS", "Plaintext"}, func(field string) bool {
		return node[field] != "" && node[field] != own[field]
	}) && (node["TLS"] == "" || node["VerifyPeer"] == own["VerifyPeer"])
}

func sameTLS(a, b *tls.Config) bool {
	sameChain := func(x, y tls.Certificate) bool { return reflect.DeepEqual(x.Certificate, y.Certificate) }
	if !a.RootCAs.Equal(b.RootCAs) || !cmp.Or(a.ClientCAs, a.RootCAs).Equal(cmp.Or(b.ClientCAs, b.RootCAs)) ||
		!slices.EqualFunc(a.Certificates, b.Certificates, sameChain) {
		return false
	}
	comparedOrIgnored := []string{"RootCAs", "ClientCAs", "Certificates", "ClientAuth", "ServerName", "NextProtos", "MinVersion"}
	for field, x := range reflect.ValueOf(a).Elem().Fields() {
		y := reflect.ValueOf(b).Elem().FieldByIndex(field.Index)
		switch {
		case !field.IsExported() || slices.Contains(comparedOrIgnored, field.Name):
		case x.Kind() == reflect.Func:
			if closure(x) != closure(y) {
				return false
			}
		case !reflect.DeepEqual(x.Interface(), y.Interface()):
			return false
		}
	}
	return true
}

// closure identifies a function together with the variables that it has captured.
// Package reflect tells only its code, which two callbacks that trust different peers may share.
func closure(f reflect.Value) unsafe.Pointer { return *(*unsafe.Pointer)(f.Addr().UnsafePointer()) }
