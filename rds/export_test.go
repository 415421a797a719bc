package rds

// Attach is [Config.Listen] as a process sees it that does not have the node itself.
func (c *Config) Attach(addr Addr) (*Socket, error) {
	s, err := c.attach(addr)
	return s, opError("listen", addr, Addr{}, err)
}
