package version

import (
	"runtime/debug"
	"testing"
)

func TestCommitIsThatOfGordsInEachKindOfBuild(t *testing.T) {
	own := debug.Module{Path: module, Version: "v0.0.0-20260304120000-0123456789ab"}
	other := debug.Module{Path: "example.org/store", Version: "v0.0.0-20260304120000-ffffffffffff"}
	replaced := debug.Module{Path: module, Version: own.Version, Replace: &debug.Module{Path: "../gords", Version: "(devel)"}}
	checkout := func(modified string) []debug.BuildSetting {
		return []debug.BuildSetting{{Key: "vcs.revision", Value: "abcdefabcdef0123456789"}, {Key: "vcs.modified", Value: modified}}
	}
	for name, c := range map[string]struct {
		info debug.BuildInfo
		want string
	}{
		"a clone":                   {debug.BuildInfo{Main: own, Settings: checkout("false")}, "abcdefabcdef"},
		"a clone with changes":      {debug.BuildInfo{Main: own, Settings: checkout("true")}, "abcdefabcdef-modified"},
		"go install with a version": {debug.BuildInfo{Main: own}, "0123456789ab"},
		"a user's program":          {debug.BuildInfo{Main: other, Deps: []*debug.Module{&own}, Settings: checkout("true")}, "0123456789ab"},
		"a replaced module":         {debug.BuildInfo{Main: other, Deps: []*debug.Module{&replaced}, Settings: checkout("false")}, ""},
	} {
		if got := commitIn(&c.info); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
