package rds

import (
	"github.com/gords/gords/internal/hostaddr"
)

// ListenFor binds a free port from which to talk to peer, and takes no address that
// another program may need. If this process or rdsd has a node on the address of the
// route to peer, the socket is that node's, and so has its TLS and allow-list. Otherwise
// it is a client, as from Listen(":0").
func ListenFor(peer Addr) (*Socket, error) {
	ip, err := hostaddr.Source(peer.IP.Unmap())
	if err != nil {
		return nil, opError("listen", Addr{}, peer, err)
	}
	c, local := &Config{}, Addr{IP: ip}
	if c.hasNode(local) || hasDaemon(c.place(local)) {
		return c.Listen(local.String())
	}
	s, err := c.attach(local)
	if s != nil || err != nil {
		return s, opError("listen", local, Addr{}, err)
	}
	return c.Listen(":0")
}
