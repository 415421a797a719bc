package ib

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/internal/verbs/keyproof"
	"github.com/gords/gords/mr"
)

const (
	// proofWait is how long a node's start waits for the proof. After that only
	// registrations do.
	proofWait = time.Second
	// A proof that could not be run, as with the port down, is tried again after
	// pauses that double.
	firstProofPause, lastProofPause = 2 * time.Second, 5 * time.Minute
	// maxParked is how many freed keys are held back on a device that would
	// issue them again at once.
	maxParked = 256
)

// keys is the transport's [mr.Registrar]. It declines until the device has
// passed its proof.
type keys struct {
	domain *domain
	judged chan struct{} // closed after the first attempt
	proof  atomic.Pointer[keyproof.Result]

	mu     sync.Mutex
	parked []region // oldest first
	room   int      // for those
}

// parkingPage is where parked keys point, with no rights. It is never unmapped.
var parkingPage = sync.OnceValues(func() ([]byte, error) {
	return unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
})

func newKeys(d *domain) *keys {
	// Each parked key counts as a region, and as a page of locked memory.
	room := min(maxParked, uint64(d.attributes.MaxRegions/8), d.attributes.LockedMemory/8/uint64(os.Getpagesize()))
	return &keys{domain: d, judged: make(chan struct{}), room: int(room)}
}

// proveKeys runs until there is a verdict, or the transport closes.
func (s *service) proveKeys(report *atomic.Pointer[string]) {
	judged := sync.OnceFunc(func() { close(s.keys.judged) })
	defer judged()
	for pause := firstProofPause; ; pause = min(2*pause, lastProofPause) {
		result, err := keyproof.Run(s.ctx, s.domain.device, s.local)
		var distrust string
		switch {
		case s.ctx.Err() != nil:
			return
		case err != nil:
			distrust = s.domain.attributes.Name + ": " + err.Error()
			if s.counters.add(failedProofs, 1); pause == firstProofPause || errors.Is(err, keyproof.ErrUnsafe) {
				s.logger.Warn("keys are made in software, which is slower and serves no kernel peer", zap.Error(err))
			}
		default:
			if s.keys.proof.Store(&result); pause > firstProofPause {
				s.logger.Info("the RDMA device holds keys from now on")
			}
		}
		report.Store(&distrust)
		if judged(); err == nil || errors.Is(err, keyproof.ErrUnsafe) || !sleep(s.ctx, pause) {
			return
		}
	}
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func (k *keys) MaxRegions() int { return k.domain.attributes.MaxRegions }

func (k *keys) Register(buf []byte, iova uint64, access mr.Access) (mr.Registration, error) {
	if <-k.judged; k.proof.Load() == nil {
		return nil, mr.ErrDeclined
	}
	var rights verbs.Access
	if access&mr.RemoteRead != 0 {
		rights |= verbs.RemoteRead
	}
	if access&mr.RemoteWrite != 0 {
		rights |= verbs.RemoteWrite | verbs.LocalWrite
	}
	if !k.domain.hold() {
		return nil, net.ErrClosed
	}
	registered, err := k.domain.register(buf, iova, rights)
	if err != nil {
		_ = k.domain.release()
		return nil, err
	}
	return &registration{keys: k, region: registered, key: registered.RemoteKey()}, nil
}

type registration struct {
	keys   *keys
	region region
	key    uint32
	once   sync.Once
}

func (r *registration) Key() uint32 { return r.key }

func (r *registration) Close() (err error) {
	r.once.Do(func() { err = errors.Join(r.keys.free(r.region), r.keys.domain.release()) })
	return err
}

// free kills a key. Where the next region would get it, a late operation or
// datagram would reach that region, so the key is parked for a while instead.
// Registering something else in its place would not do: mlx5 keeps a stack of
// keys for each size.
func (k *keys) free(r region) error {
	if !k.proof.Load().ReissuesKeys {
		return r.Close()
	}
	page, err := parkingPage()
	if err != nil || r.park(page) != nil {
		return r.Close()
	}
	if oldest, full := k.exchange(r); full {
		return oldest.Close()
	}
	return nil
}

// exchange takes a parked key, and returns the oldest if there are too many.
func (k *keys) exchange(r region) (oldest region, full bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.parked = append(k.parked, r); len(k.parked) <= k.room {
		return region{}, false
	}
	oldest, k.parked = k.parked[0], k.parked[1:]
	return oldest, true
}

// stop closes the parked keys, and those that come later.
func (k *keys) stop() {
	k.mu.Lock()
	parked := k.parked
	k.parked, k.room = nil, 0
	k.mu.Unlock()
	for _, r := range parked {
		_ = r.Close() // only a device that is gone fails
	}
}
