//go:build linux && !gords_portable && !amd64

package emulate

var legacyDups []int32
