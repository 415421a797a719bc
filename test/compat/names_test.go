//go:build linux && !gords_portable

package compat

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// checkNames requires every flag, JSON key, counter and metric of the release.
func checkNames(t *testing.T, released, current build) {
	promised, have := released.names(t), current.names(t)
	for _, name := range []string{"rdsd --allow", "json.nodes.counters.send_queued", "json.sockets.port", "metric rds_connection_up"} {
		if !promised[name] {
			t.Errorf("the survey of the release missed %s", name)
		}
	}
	for name := range promised {
		if !have[name] {
			t.Errorf("%s is gone", name)
		}
	}
}

func (b build) names(t *testing.T) map[string]bool {
	names := map[string]bool{}
	add := func(prefix, pattern, text string) {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			names[prefix+match[1]] = true
		}
	}
	for _, command := range []string{"rdsd", "rds-info", "rds-ping", "rds-stress"} {
		p := b.start(t, command+" -h")
		<-p.exited
		_, usage := p.output()
		add(command+" ", `(?m)^ +((-\w, )?--[\w-]+)`, usage)
		names[fmt.Sprintf("%s -h: %v", command, p.ProcessState)] = true
	}

	ips := testnet.Addrs(t, 3)
	b.startDaemon(t, ips[0], "")
	b.startDaemon(t, ips[1], "")
	// It keeps a socket open.
	ping := b.start(t, fmt.Sprintf("rds-ping -i 60 -I %v %v", ips[0], ips[1]))
	testnet.WaitFor(t, "a reply", func() bool {
		stdout, _ := ping.output()
		return strings.Contains(stdout, "usec")
	})

	addKeys(t, names, "json", json.RawMessage(b.start(t, "rds-info --json --only "+ips[0].String()).succeed(t)))
	b.start(t, fmt.Sprintf("rds-info --only %v --metrics %v:9385", ips[0], ips[2]))
	testnet.WaitFor(t, "metrics", func() bool {
		response, err := new(http.Transport).RoundTrip(request(t, fmt.Sprintf("http://%v:9385/metrics", ips[2])))
		if err != nil {
			return false
		}
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		check(t, err)
		add("metric ", `(?m)^(rds_\w+)`, string(text))
		return true
	})
	return names
}

func request(t *testing.T, url string) *http.Request {
	r, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	check(t, err)
	return r
}

// addKeys adds the path of each key in a JSON value.
func addKeys(t *testing.T, names map[string]bool, path string, value json.RawMessage) {
	switch value[0] {
	case '[':
		var elements []json.RawMessage
		check(t, json.Unmarshal(value, &elements))
		for _, element := range elements {
			addKeys(t, names, path, element)
		}
	case '{':
		var members map[string]json.RawMessage
		check(t, json.Unmarshal(value, &members))
		for key, member := range members {
			names[path+"."+key] = true
			addKeys(t, names, path+"."+key, member)
		}
	}
}
