package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
)

const addressEnv = "REPLICA_ADDRESS"

// becomeReplicaIfAsked serves until SIGTERM, and prints each request that it runs.
func becomeReplicaIfAsked() {
	address := os.Getenv(addressEnv)
	if address == "" {
		return
	}
	stopping := make(chan os.Signal, 1)
	signal.Notify(stopping, syscall.SIGTERM)
	socket, err := rds.Listen(address)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")
	server := call.New(socket, call.Config{Handler: func(_ context.Context, _ string, request []byte) ([]byte, error) {
		_, err := fmt.Printf("%s\n", request)
		return nil, err
	}})
	<-stopping
	if err := server.Shutdown(context.Background()); err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

// ledger has the requests that the replicas have run.
type ledger struct {
	mu    sync.Mutex
	seen  map[string]bool
	twice int
}

func (l *ledger) add(request string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.seen[request] {
		l.twice++
	}
	l.seen[request] = true
}

func (l *ledger) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.seen)
}

// awaitMore gives up after a while, since the load reports calls that fail.
func (l *ledger) awaitMore(requests int) {
	for goal, start := l.count()+requests, time.Now(); l.count() < goal && time.Since(start) < 10*time.Second; {
		time.Sleep(5 * time.Millisecond)
	}
}

// replica is one process after another at an address.
type replica struct {
	addr    rds.Addr
	ledger  *ledger
	process *os.Process
	// These are closed when the process has run a request, and when it has exited.
	serving, exited chan struct{}
}

func (r *replica) start() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(program)
	cmd.Env, cmd.Stderr = append(os.Environ(), addressEnv+"="+r.addr.String()), os.Stderr
	output, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(output)
	if !lines.Scan() {
		return fmt.Errorf("the replica at %v did not start: %w", r.addr, cmd.Wait())
	}
	serving, exited := make(chan struct{}), make(chan struct{})
	r.process, r.serving, r.exited = cmd.Process, serving, exited
	go func() {
		defer close(exited)
		noteServing := sync.OnceFunc(func() { close(serving) })
		for lines.Scan() {
			r.ledger.add(lines.Text())
			noteServing()
		}
		_ = cmd.Wait() // a signal may be its status
	}()
	return nil
}

func (r *replica) end(with syscall.Signal) {
	_ = r.process.Signal(with) // it may have ended already
	<-r.exited
}
