package endpoint

import "slices"

// maxFailures is how many destinations are named in one report.
const maxFailures = 64

// AddFailures merges failures into a report, and keeps that short.
func AddFailures(report []Failure, failures ...Failure) []Failure {
	for _, f := range failures {
		same := func(g Failure) bool { return g.To == f.To && g.Status == f.Status }
		if len(report) >= maxFailures && !slices.ContainsFunc(report, same) {
			f = Failure{Status: f.Status, Count: f.Count}
		}
		if i := slices.IndexFunc(report, same); i >= 0 {
			report[i].Count += f.Count
		} else {
			report = append(report, f)
		}
	}
	return report
}
