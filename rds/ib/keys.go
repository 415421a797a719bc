//go:build linux && !gords_portable

package ib

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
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
	// maxRecent is how many freed keys are held back on a device that would
	// issue them again at once.
	maxRecent = 256
	// maxSetAside is how many more keys can be kept out of use on such a device.
	maxSetAside = 1 << 16
)

// keys is the transport's [mr.Registrar]. It declines until the device has
// passed its proof.
type keys struct {
	gate
	domain  *domain
	windows *windows
	judged  chan struct{} // closed after the first attempt
	proof   atomic.Pointer[keyproof.Result]

	distance int // how many keys are in recent

	disabledMu sync.Mutex // guards the rest
	// All of these are registered with no rights, the oldest first.
	recent  []region // freed lately
	resting []region // set aside until their room is needed
	banned  []region // set aside for good
	room    int      // for the last two
	stopped bool
}

// blankPage is where disabled keys point, with no rights. It is never unmapped.
var blankPage = sync.OnceValues(func() ([]byte, error) {
	return unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
})

func newKeys(d *domain, w *windows) *keys {
	// Each disabled key counts as a region, and as a page of locked memory.
	room := int(min(maxSetAside, uint64(d.attributes.MaxRegions/8), d.attributes.LockedMemory/8/uint64(os.Getpagesize())))
	return &keys{
		gate:   gate{links: map[netip.Addr][]*link{}},
		domain: d, windows: w, judged: make(chan struct{}), distance: min(maxRecent, room), room: room,
	}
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
			s.counters.add(failedProofs, 1)
			if pause == firstProofPause || errors.Is(err, keyproof.ErrUnsafe) {
				s.logger.Warn("keys are made in software, which is slower and serves no kernel peer", zap.Error(err))
			}
		default:
			s.keys.proof.Store(&result)
			if pause > firstProofPause {
				s.logger.Info("the RDMA device holds keys from now on")
			}
		}
		report.Store(&distrust)
		judged()
		if err == nil || errors.Is(err, keyproof.ErrUnsafe) {
			return
		}
		slept := sleep(s.ctx, pause)
		if !slept {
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

func (k *keys) ReuseDistance() int {
	if proof := k.proof.Load(); proof != nil && !proof.ReissuesKeys {
		return proof.Regions
	}
	return k.distance
}

func remoteRights(access mr.Access) (rights verbs.Access) {
	if access&mr.RemoteRead != 0 {
		rights |= verbs.RemoteRead
	}
	if access&mr.RemoteWrite != 0 {
		rights |= verbs.RemoteWrite
	}
	return rights
}

func (k *keys) OpenWindow(buf []byte, iova uint64, access mr.Access, unused func(uint32) bool) mr.Window {
	if k.proof.Load() == nil {
		return nil
	}
	return k.windows.open(buf, iova, remoteRights(access), unused)
}

func (k *keys) Register(buf []byte, iova uint64, access mr.Access) (mr.Registration, error) {
	<-k.judged
	if k.proof.Load() == nil {
		return nil, mr.ErrDeclined
	}
	rights := remoteRights(access)
	if access&mr.RemoteWrite != 0 {
		rights |= verbs.LocalWrite
	}
	open := k.domain.hold()
	if !open {
		return nil, net.ErrClosed
	}
	registered, err := k.domain.register(buf, iova, rights)
	if err != nil {
		madeRoom := k.windows.dropBackings(0)
		if madeRoom {
			registered, err = k.domain.register(buf, iova, rights)
		}
	}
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

func (r *registration) Close() error {
	_, err := r.end(r.keys.addRecent)
	return err
}

func (r *registration) SetAside(forGood bool) bool {
	kept, _ := r.end(func(disabled region) []region { return r.keys.addSetAside(disabled, forGood) }) // only a device that is gone fails
	return kept
}

// end kills the key, and reports whether it stays disabled. On a device that would
// give it to the next region it is disabled, and passed to add, which returns the keys
// that there is no room for. Registering something else in its place would not do:
// mlx5 keeps a stack of keys for each size.
func (r *registration) end(add func(region) (surplus []region)) (kept bool, err error) {
	r.once.Do(func() {
		surplus := []region{r.region}
		disabled := r.keys.disable(&surplus[0])
		if disabled {
			surplus = add(surplus[0])
		}
		kept = !slices.ContainsFunc(surplus, func(s region) bool { return s.Region == r.region.Region })
		err = errors.Join(closeAll(surplus), r.keys.domain.release())
	})
	return kept, err
}

func (k *keys) disable(r *region) bool {
	if !k.proof.Load().ReissuesKeys {
		return false
	}
	page, err := blankPage()
	if err == nil {
		err = r.disable(page)
	}
	return err == nil
}

func (k *keys) addRecent(r region) (surplus []region) {
	k.disabledMu.Lock()
	defer k.disabledMu.Unlock()
	if k.stopped {
		return []region{r}
	}
	k.recent, surplus = keepNewest(append(k.recent, r), k.distance)
	return surplus
}

func (k *keys) addSetAside(r region, forGood bool) (surplus []region) {
	k.disabledMu.Lock()
	defer k.disabledMu.Unlock()
	switch {
	case k.stopped || len(k.banned) == k.room:
		return []region{r}
	case forGood:
		k.banned = append(k.banned, r)
	default:
		k.resting = append(k.resting, r)
	}
	k.resting, surplus = keepNewest(k.resting, k.room-len(k.banned))
	return surplus
}

func keepNewest(regions []region, count int) (kept, surplus []region) {
	cut := max(len(regions)-count, 0)
	return regions[cut:], regions[:cut]
}

func closeAll(regions []region) (err error) {
	for _, r := range regions {
		err = errors.Join(err, r.Close())
	}
	return err
}

// stop closes the disabled keys, and those that come later.
func (k *keys) stop() {
	k.disabledMu.Lock()
	all := slices.Concat(k.recent, k.resting, k.banned)
	k.recent, k.resting, k.banned, k.stopped = nil, nil, nil, true
	k.disabledMu.Unlock()
	_ = closeAll(all) // only a device that is gone fails
}
