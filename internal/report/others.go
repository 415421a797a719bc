//go:build linux && !gords_portable

package report

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
)

// stopPoll is how often a wait for a node checks if its process is stopped.
const stopPoll = 100 * time.Millisecond

// Ask adds nodes through their control sockets, all at once. One that does not answer
// is listed with its status, and one that has just stopped is left out.
func (r *Report) Ask(ctx context.Context, nodes []control.Node) {
	query := rds.StateQuery{Datagrams: r.Query.Datagrams}
	if keys := r.Query.Regions; keys != nil {
		// The node reads the range from 0 to 0 as all keys; Add filters again.
		query.Regions, query.FirstKey, query.LastKey = true, keys.First, max(keys.Last, 1)
	}
	answers := make([]answer, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() { answers[i] = ask(ctx, node, query) })
	}
	asking.Wait()
	pids := new(control.PIDs)
	for i, node := range nodes {
		a := &answers[i]
		if errors.Is(a.err, control.ErrNoNode) {
			continue
		}
		translate := pids.Of(node, a.owners)
		for i := range a.state.Sockets {
			s := &a.state.Sockets[i]
			s.PID = translate(s.Port, s.PID)
		}
		r.Add(describeNode(node, a.err), node.Addr.Addr(), &a.state)
	}
}

// AddAttached adds the nodes that this process has attached sockets to, unless the
// report has them already. One that has gone is listed as failed.
func (r *Report) AddAttached(ctx context.Context) {
	isListed := func(node control.Node) bool {
		return slices.ContainsFunc(r.Nodes, func(n Node) bool { return n.Name == node.Name() })
	}
	nodes := slices.DeleteFunc(control.Attached(), isListed)
	for i, node := range nodes {
		// A restart has changed its pid.
		if now, err := control.Find(node.Addr); err == nil && now.Addr == node.Addr {
			nodes[i] = now
		}
	}
	r.Ask(ctx, nodes)
	for _, node := range slices.DeleteFunc(nodes, isListed) {
		r.Add(describeNode(node, control.ErrNoNode), node.Addr.Addr(), &rds.NodeState{})
	}
}

// answer is what a node said.
type answer struct {
	state  rds.NodeState
	owners control.Owners
	err    error
}

// ask does not sit out the control socket's patience with a stopped process.
func ask(ctx context.Context, node control.Node, query rds.StateQuery) answer {
	ctx, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel(nil)
	watching.Go(func() {
		for tick := time.Tick(stopPoll); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-tick:
				if readProcess(node.PID).Stopped {
					cancel(control.ErrFrozen)
				}
			}
		}
	})
	state, owners, err := control.Snapshot[rds.NodeState](ctx, node, query)
	if errors.Is(err, context.Canceled) {
		err = context.Cause(ctx)
	}
	return answer{state, owners, err}
}

func describeNode(node control.Node, err error) Node {
	n := Node{Name: node.Name(), Kind: kindOf(node.Daemon, node.Client), Status: Running, PID: node.PID, UID: node.UID}
	switch {
	case err == nil:
		return n
	case errors.Is(err, control.ErrFrozen):
		n.Status = Frozen
	case errors.Is(err, syscall.EACCES):
		n.Status = Denied
	default:
		n.Status = Failed
	}
	n.Error = err.Error()
	return n
}

func readProcess(pid int) Process {
	if !control.OwnsProc() { // the pid would be another process's there
		return Process{}
	}
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	return parseStat(string(stat))
}

// parseStat reads "pid (comm) state ...", where comm may hold any byte.
func parseStat(stat string) Process {
	first, last := strings.IndexByte(stat, '('), strings.LastIndexByte(stat, ')')
	if first < 0 || last < first {
		return Process{}
	}
	return Process{Comm: stat[first+1 : last], Stopped: strings.HasPrefix(stat[last:], ") T")}
}
