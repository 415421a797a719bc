//go:build linux && !gords_portable

package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Newest is the series of the newest kernel in the Debian archive's backports.
const Newest = "newest"

const (
	backports = "trixie-backports"
	keyring   = "/usr/share/keyrings/debian-archive-keyring.gpg"
)

// source is where apt finds the kernels of a series.
type source struct {
	// meta is the package that depends on the latest build, and parts are those that hold one.
	meta    string
	parts   []string
	options []string // for apt's commands
}

// findSource may keep files in scratch.
func findSource(ctx context.Context, series, scratch string) (source, error) {
	switch series {
	case "6.1":
		return source{meta: "linux-image-amd64", parts: []string{"linux-image"}}, nil
	case "6.12":
		return source{meta: "linux-image-6.12-amd64", parts: []string{"linux-image"}}, nil
	case Newest:
		options, err := listBackports(ctx, scratch)
		return source{"linux-image-amd64", []string{"linux-binary", "linux-modules", "linux-base"}, options}, err
	}
	return source{}, fmt.Errorf("no kernel series %q; choose 6.1, 6.12 or %s", series, Newest)
}

// listBackports makes an apt state that knows only the backports, from the archive
// that the host uses, and returns the options that choose it. The host's own is left alone.
func listBackports(ctx context.Context, state string) (options []string, err error) {
	archives, err := output(ctx, "", "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Identifier: Packages")
	if err != nil {
		return nil, err
	}
	archive, _, _ := strings.Cut(archives, "\n")
	if archive == "" {
		return nil, errors.New("apt knows no Debian archive; on Debian 12, run apt-get update")
	}
	sources, lists := filepath.Join(state, "sources.list"), filepath.Join(state, "lists")
	entry := fmt.Sprintf("deb [signed-by=%s] %s %s main\n", keyring, archive, backports)
	if err := errors.Join(os.WriteFile(sources, []byte(entry), 0o644), os.MkdirAll(filepath.Join(lists, "partial"), 0o755)); err != nil {
		return nil, err
	}
	options = []string{
		"-oDir::Etc::SourceList=" + sources, "-oDir::Etc::SourceParts=-", "-oDir::State::Lists=" + lists,
		"-oDir::State::Status=" + os.DevNull, "-oDir::Cache=" + state, "-oAcquire::Languages=none",
	}
	_, err = output(ctx, "", "apt-get", slices.Concat(options, []string{"update", "--error-on=any"})...)
	return options, err
}

// latest returns the release of the latest build.
func (s source) latest(ctx context.Context) (string, error) {
	depends, _ := output(ctx, "", "apt-cache", slices.Concat(s.options, []string{"depends", s.meta})...)
	match := regexp.MustCompile(`Depends: linux-image-(\d\S+)`).FindStringSubmatch(depends)
	if match == nil {
		return "", fmt.Errorf("apt knows no %s; on Debian 12, run apt-get update", s.meta)
	}
	return match[1], nil
}

// download puts the packages of a release into a folder, and returns their files.
func (s source) download(ctx context.Context, release, folder string) ([]string, error) {
	args := slices.Concat(s.options, []string{"download"})
	for _, part := range s.parts {
		args = append(args, part+"-"+release)
	}
	if _, err := output(ctx, folder, "apt-get", args...); err != nil {
		return nil, fmt.Errorf("%w\nif the package lists are old, run apt-get update", err)
	}
	return filepath.Glob(filepath.Join(folder, "*.deb"))
}
