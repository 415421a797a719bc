// Package services tests package stream with the libraries that Go services are made
// of. It is a module of its own, so that they stay out of the main go.mod.
//
// The few lines that each library needs are in glue.go.
package services
