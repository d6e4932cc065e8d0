package transport

// Reconfigure changes some settings of a running node, all or none, and ends no
// operation. Of c it reads only these, where zero means the default as for New:
//
//   - RetryCount and TransactionTimeout, for messages that start afterwards
//   - HealthSensitivity, RecoveryLimit and NUMARange
//   - DisableDiscovery, of which peers are told, and DropAsymmetric
//   - RouterCheckInterval, RouterPingTimeout and IgnoreRouterFarSide
//   - LNDTimeout, for interfaces that are added afterwards
//   - RouterBuffers, which cannot change once the node has forwarded
//
// To change one, pass what Config returns with that field set.
func (n *Node) Reconfigure(c Config) error {
	defer n.lockControl().unlockAside()
	old := n.live.Load()
	next := *old
	next.RetryCount, next.TransactionTimeout, next.LNDTimeout = c.RetryCount, c.TransactionTimeout, c.LNDTimeout
	next.HealthSensitivity, next.RecoveryLimit, next.NUMARange = c.HealthSensitivity, c.RecoveryLimit, c.NUMARange
	next.DisableDiscovery, next.DropAsymmetric, next.RouterBuffers = c.DisableDiscovery, c.DropAsymmetric, c.RouterBuffers
	next.RouterCheckInterval, next.RouterPingTimeout, next.IgnoreRouterFarSide = c.RouterCheckInterval, c.RouterPingTimeout, c.IgnoreRouterFarSide
	switch err := next.complete(); {
	case err != nil:
		return err
	case !n.running():
		return ErrClosed
	case next.RouterBuffers != old.RouterBuffers && n.router.Load() != nil:
		return invalid("the router buffers cannot change once a node has forwarded; restart it")
	}
	n.live.Store(&next)
	n.peers.Reconfigure(next.forPeers())
	return nil
}
