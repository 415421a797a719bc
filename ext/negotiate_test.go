package ext_test

import (
	"errors"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/ext"
)

const offerBytes = "01 0000 0301 f0 67524453 01 05 00000003"

func TestAnOfferIsAVersionExtensionToAKernel(t *testing.T) {
	offer, want := ext.Offer{Version: 0x0301, Revision: 1, TOS: 5, Features: ext.FeatureReliable | ext.FeatureRDMA}, area(t, offerBytes)
	if got := offer.Encode(); got != want {
		t.Errorf("encoded as %x, want %x", got, want)
	}
	if got, ok := ext.ParseOffer(&want); !ok || got != offer {
		t.Errorf("parsed as %+v, %v", got, ok)
	}
	if got := ext.Parse(&want); got != (ext.Headers{}) {
		t.Errorf("as extensions it reads %+v", got)
	}
	for text := range golden {
		if a := area(t, text); hasOffer(&a) {
			t.Errorf("%s was taken for an offer", text)
		}
	}
}

func hasOffer(a *ext.Area) bool {
	_, ok := ext.ParseOffer(a)
	return ok
}

func TestAllPairsOfRangesSettleOnTheHighestCommonVersion(t *testing.T) {
	versions := []ext.Version{0x0300, 0x0301, 0x0302, 0x0400, 0x0401, 0x0500}
	var offers []ext.Offer
	for i, newest := range versions {
		for _, oldest := range append([]ext.Version{0}, versions[:i+1]...) {
			offers = append(offers, ext.Offer{Version: newest, Oldest: oldest})
		}
	}
	speaks := func(o ext.Offer, v ext.Version) bool {
		return v <= o.Version && v >= o.Oldest && (o.Oldest != 0 || v>>8 == o.Version>>8)
	}
	for _, ours := range offers {
		for _, theirs := range offers {
			var want ext.Version
			for _, v := range versions {
				if speaks(ours, v) && speaks(theirs, v) {
					want = v
				}
			}
			got, err := ext.Negotiate(ours, theirs)
			if got.Version != want || errors.Is(err, ext.ErrNoCommonVersion) != (want == 0) {
				t.Errorf("%+v and %+v gave %v and error %v, want %v", ours, theirs, got.Version, err, want)
			}
			if err != nil && (!strings.Contains(err.Error(), ours.Version.String()) || !strings.Contains(err.Error(), theirs.Version.String())) {
				t.Errorf("%q does not name %v and %v", err, ours.Version, theirs.Version)
			}
		}
	}
}

func TestBothEndsAgreeOnWhatBothOffer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ours, theirs := rapid.Make[ext.Offer]().Draw(t, "ours"), rapid.Make[ext.Offer]().Draw(t, "theirs")
		ours.Version, ours.Oldest, theirs.Version, theirs.Oldest = 0x0301, 0, 0x0301, 0
		ours.Revision, theirs.Revision = max(ours.Revision, 2), max(theirs.Revision, 2)
		want := ext.Agreement{Version: 0x0301, Revision: min(ours.Revision, theirs.Revision)}
		if common := ours.Features & theirs.Features; common&ext.FeatureReliable != 0 {
			want.Features = common
		}
		here, _ := ext.Negotiate(ours, theirs)
		if there, _ := ext.Negotiate(theirs, ours); here != want || there != want {
			t.Fatalf("agreed on %+v here and %+v there, want %+v", here, there, want)
		}
	})
}

func FuzzOffer(f *testing.F) {
	seed := area(f, offerBytes)
	f.Add(seed[:])
	f.Add(seed[:7])
	f.Fuzz(func(t *testing.T, data []byte) {
		var a ext.Area
		copy(a[:], data)
		theirs, ok := ext.ParseOffer(&a)
		if !ok {
			return
		}
		if theirs.Encode() != a {
			t.Errorf("%x parsed as %+v, which encodes differently", a, theirs)
		}
		got, err := ext.Negotiate(ext.Offer{Version: 0x0301, Revision: 2, Features: ext.FeatureReliable}, theirs)
		if err == nil && (got.Version < 0x0300 || got.Version > 0x0301 || got.Revision > 2 || got.Features > ext.FeatureReliable) {
			t.Errorf("agreed on %+v, which we did not offer", got)
		}
	})
}
