package rds

import (
	"errors"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
)

// SetOwner names the process that rds-info shows for the socket, for a program
// that holds it on behalf of another. It grants no rights.
func (s *Socket) SetOwner(pid int) error {
	if s.embedded == nil {
		return s.set(endpoint.Owner, int64(pid))
	}
	s.embedded.SetPID(pid)
	return nil
}

// Registered reports whether a region of this socket is live: neither spent nor
// unregistered. With an rdsd that is too old to say, the error matches ENOPROTOOPT.
func (s *Socket) Registered(cookie Cookie) (bool, error) {
	if s.embedded != nil {
		return s.regions.Owns(s.local.Port, cookie), nil
	}
	err := s.set(endpoint.CheckRegion, int64(cookie))
	if errors.Is(err, mr.ErrUnknownKey) {
		return false, nil
	}
	return err == nil, err
}
