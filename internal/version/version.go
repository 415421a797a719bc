// Package version says which gords a program was built from.
package version

import (
	"regexp"
	"runtime/debug"
	"sync"
)

// Release is the version of the whole project. packaging/dist reads it from this line.
const Release = "0.2.0"

const module = "github.com/gords/gords"

// linked is the commit, if the Makefile has given it to the linker.
var linked string

// Commit returns 12 digits of the commit, followed by "-modified" if the checkout had
// changes. It is empty if the build did not record one.
var Commit = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok && linked == "" {
		return commitIn(info)
	}
	return linked
})

// pseudoVersion matches the version that Go gives to a commit with no tag.
var pseudoVersion = regexp.MustCompile(`\d{14}-([0-9a-f]{12})`)

func commitIn(info *debug.BuildInfo) string {
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	// In another module's program, the settings describe that module's repository.
	if commit := settings["vcs.revision"]; commit != "" && info.Main.Path == module {
		commit = commit[:min(len(commit), 12)]
		if settings["vcs.modified"] == "true" {
			commit += "-modified"
		}
		return commit
	}
	for _, m := range append([]*debug.Module{&info.Main}, info.Deps...) {
		if m.Path != module {
			continue
		}
		if m.Replace != nil {
			m = m.Replace
		}
		if match := pseudoVersion.FindStringSubmatch(m.Version); match != nil {
			return match[1]
		}
	}
	return ""
}

// Full returns the release and the commit as one word, such as 0.2.0+3afdd33c01be.
func Full() string {
	if Commit() == "" {
		return Release
	}
	return Release + "+" + Commit()
}
