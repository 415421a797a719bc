package cli

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/gords/gords/rds"
)

// peerNames are patterns for the DNS names and URIs in certificates.
type peerNames []string

func namesFlag(c *Command, config *rds.Config) {
	var names peerNames
	c.Var(funcValue{"LIST", func(list string) error {
		for _, name := range SplitList(list) {
			if _, err := netip.ParseAddr(name); err == nil {
				return fmt.Errorf("%s is an address; give DNS names or URIs, or leave the flag out to have addresses checked", name)
			}
			if _, err := path.Match(name, ""); err != nil || name == "" {
				return errors.New("an entry is empty or no name; give names such as *.example.org,spiffe://example.org/web")
			}
			names = append(names, name)
		}
		config.VerifyPeer = names.verify
		return nil
	}}, "tls-names", "accept peers whose certificates have one of these DNS names or URIs, whatever their address; * is any part of a label or segment")
}

func (names peerNames) verify(_ netip.Addr, certificate *x509.Certificate) error {
	shown := slices.Clone(certificate.DNSNames)
	for _, uri := range certificate.URIs {
		shown = append(shown, uri.String())
	}
	for _, pattern := range names {
		for _, name := range shown {
			if matches, _ := path.Match(asPath(pattern), asPath(name)); matches {
				return nil
			}
		}
	}
	return fmt.Errorf("its certificate has the names %.200q, of which none is in --tls-names", shown[:min(len(shown), 8)])
}

// asPath makes segments of the labels of a DNS name, and leaves a URI as it is.
func asPath(name string) string {
	if strings.Contains(name, ":") {
		return name
	}
	return strings.ReplaceAll(strings.ToLower(strings.TrimSuffix(name, ".")), ".", "/")
}
