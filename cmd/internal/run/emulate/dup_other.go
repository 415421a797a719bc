//go:build !amd64

package emulate

var legacyDups []int32
