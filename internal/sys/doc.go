// Package sys has the few system calls that code for all systems makes.
//
// There are two builds. A file that needs Linux has the constraint "linux && !gords_portable".
// What stands in for it elsewhere is in a file whose name ends in portable.go, with the opposite
// constraint. So the tag gords_portable selects on Linux the code that other systems run.
package sys
