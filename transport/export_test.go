package transport

// NewWithShards is New with a bound on the number of shards.
var NewWithShards = newNode

// Tick does what the node's timer does.
func (n *Node) Tick() { n.tick() }

// SetGeneration moves the counter from which every shard makes its ids.
func (n *Node) SetGeneration(generation uint32) {
	s := n.lockControl()
	defer s.unlock()
	s.eachShard(func(sh *shard) { sh.Serial.Generation = generation })
}
