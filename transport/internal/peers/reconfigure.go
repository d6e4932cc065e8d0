package peers

// Reconfigure takes from c the settings that can change while the node runs.
func (t *Table) Reconfigure(c Config) {
	t.Selector.Retune(c.Selector.Sensitivity, c.Selector.NUMARange)
	t.config.RecoveryLimit, t.config.RouterPingTimeout, t.config.IgnoreRouterFarSide = c.RecoveryLimit, c.RouterPingTimeout, c.IgnoreRouterFarSide
	if r := t.routing.Load(); r != nil && c.RouterCheckInterval != t.config.RouterCheckInterval && c.RouterCheckInterval != 0 {
		for _, g := range r.gateways {
			t.checkBy(g, t.host.Now()+c.RouterCheckInterval)
		}
	}
	t.config.RouterCheckInterval = c.RouterCheckInterval
	t.noDiscovery.Store(c.DisableDiscovery)
	t.Announce()
}
