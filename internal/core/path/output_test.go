package path

import (
	"bytes"
	"testing"

	"github.com/gords/gords/cong"
)

func TestShrinkFreesAMapAndKeepsTheBatch(t *testing.T) {
	var o output
	frame := bytes.Repeat([]byte{1}, cong.Size)
	o.addScratch(append(o.scratch, frame...))
	o.shrink()
	o.addScratch(append(o.scratch, 2))
	if got := bytes.Join(o.bufs, nil); !bytes.Equal(got, append(frame, 2)) {
		t.Errorf("the batch changed, and has %d bytes", len(got))
	}
	o.release()
	if cap(o.scratch) >= cong.Size {
		t.Errorf("an idle link keeps %d bytes of scratch memory", cap(o.scratch))
	}
}
