package cli

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// maxPEM is far above any real bundle, and ends the reading of a device.
	maxPEM = 4 << 20

	certificateType = "CERTIFICATE"
)

// remedies has those for the kinds of block that users are likely to meet.
var remedies = map[string]string{
	// It may limit or withdraw the trust in its certificate, and only OpenSSL reads that.
	"TRUSTED CERTIFICATE":   "if you trust it for links, write it as a plain one with openssl x509 -in FILE",
	"X509 CERTIFICATE":      "write it as a plain one with openssl x509 -in FILE",
	"PKCS7":                 "take its certificates out with openssl pkcs7 -print_certs -in FILE",
	"X509 CRL":              "remove it, since certificates are not checked for revocation",
	"ENCRYPTED PRIVATE KEY": "write it without a passphrase with openssl pkey -in FILE",
}

// pemFile is a file of certificates and keys.
type pemFile struct {
	name         string // the flag and the path
	text         []byte
	blocks       []*pem.Block
	certificates []*x509.Certificate
}

func isKey(block *pem.Block) bool {
	return slices.Contains([]string{"PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"}, block.Type)
}

// firstKey returns the one that the standard library takes, or nil.
func (f *pemFile) firstKey() []byte {
	if i := slices.IndexFunc(f.blocks, isKey); i >= 0 {
		return f.blocks[i].Bytes
	}
	return nil
}

func (f *pemFile) holds(block *pem.Block) bool {
	return slices.ContainsFunc(f.blocks, func(other *pem.Block) bool { return bytes.Equal(other.Bytes, block.Bytes) })
}

// readPEM refuses a file with any block that the standard library would pass over: one
// that is damaged, or of a kind that it does not use.
func readPEM(flag, path string) (*pemFile, error) {
	f := &pemFile{name: flag + " " + path}
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		f.text, err = io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxPEM))
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w; name a file that this user may read", flag, err)
	}
	if len(f.text) == maxPEM {
		return nil, fmt.Errorf("%s is larger than %d MiB; name a PEM file", f.name, maxPEM>>20)
	}
	// In files that were joined, a block may follow a byte-order mark or an unended line.
	f.text = []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "\n", "-----BEGIN ", "\n-----BEGIN ").Replace(string(f.text)))

	for block, rest := pem.Decode(f.text); block != nil; block, rest = pem.Decode(rest) {
		if err := f.add(block); err != nil {
			return nil, fmt.Errorf("%s: block %d %w", f.name, len(f.blocks), err)
		}
	}
	if begun := max(bytes.Count(f.text, []byte("-BEGIN ")), bytes.Count(f.text, []byte("-END "))); begun != len(f.blocks) {
		return nil, fmt.Errorf("%s: only %d of its %d PEM blocks are whole; copy the file anew", f.name, len(f.blocks), begun)
	}
	// Text around the blocks is a comment, but DER and UTF-16 have zero bytes.
	if len(f.blocks) > 0 && bytes.IndexByte(bytes.TrimRight(f.text, "\x00\n"), 0) >= 0 {
		return nil, fmt.Errorf("%s has binary data beside its PEM blocks; convert each part to PEM in UTF-8 before you join them", f.name)
	}
	return f, nil
}

func (f *pemFile) add(block *pem.Block) error {
	f.blocks = append(f.blocks, block)
	switch {
	case block.Type == certificateType:
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return fmt.Errorf("is damaged (%w); copy the file anew", err)
		}
		f.certificates = append(f.certificates, certificate)
	case isKey(block):
	case block.Type == "EC PARAMETERS": // OpenSSL puts them before a key, which names its curve too
	default:
		return fmt.Errorf("is of the kind %q, which gords cannot use; %s", block.Type, cmp.Or(remedies[block.Type], "remove it"))
	}
	return nil
}
