package gords

import "github.com/gords/gords/internal/core/protocol"

// SkipsBase implements [protocol.Peering]. A greeting names its key, so the base is
// needed only to show whether a peer that fails is still a gords node.
func (Protocol) SkipsBase(_ protocol.Key, inDoubt bool) bool { return !inDoubt }

// Approach implements [protocol.Peering].
func (Protocol) Approach(protocol.Peer, protocol.Key) protocol.Approach { return protocol.Approach{} }

// KeepsKnocks implements [protocol.Peering].
func (Protocol) KeepsKnocks() bool { return true }
