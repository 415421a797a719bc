package main

import (
	"bytes"
	"fmt"
	"math"
)

// The chart's measures, in pixels.
const (
	chartWidth = 760
	labelWidth = 210
	barsWidth  = 450
	rowHeight  = 20
	panelGap   = 44
)

// drawChart returns an SVG image with a panel of bars for each main kind of work.
// A bar is a median, and its whisker spans the rounds.
func (r results) drawChart() []byte {
	var body bytes.Buffer
	y := 0
	for _, panel := range []trial{smallTrip, smallStream, largeStream} {
		m, unit := panel.headline()
		var trials []trial
		longest := 0.0
		for _, t := range allTrials() {
			if _, _, high := r.spread(t, m); t.group() == panel.group() && !math.IsNaN(high) {
				trials, longest = append(trials, t), max(longest, high)
			}
		}
		if len(trials) == 0 {
			continue
		}
		better := "higher"
		if panel.Work == roundTrip {
			better = "lower"
		}
		y += panelGap
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">%s, %s (%s is better)</text>`+"\n", y-10, panel.group(), unit, better)
		for _, t := range trials {
			low, median, high := r.spread(t, m)
			x := func(value float64) float64 { return labelWidth + value/longest*barsWidth }
			colour := "#a8b0b9"
			if t.Peer.isGords() {
				colour = "#1f77b4"
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-8, y+13, t.Peer)
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.1f" height="15" fill="%s"/>`, labelWidth, y+1, x(median)-labelWidth, colour)
			fmt.Fprintf(&body, `<path d="M%.1f %d.5H%.1f" stroke="#222"/>`, x(low), y+8, x(high))
			fmt.Fprintf(&body, `<text x="%.1f" y="%d">%.3g</text>`+"\n", x(high)+6, y+13, median)
			y += rowHeight
		}
	}
	return svg(y+16, &body)
}

func svg(height int, body *bytes.Buffer) []byte {
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, chartWidth, height, body)
}
