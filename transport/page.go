package transport

import (
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/router"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
)

// A shardPage is a shard and the first of each object that its messages write, on a page
// of their own. See slots.Supply for why.
type shardPage struct {
	shard      shard
	paths      paths.Supply
	operations slots.Supply[ops.Op]
	messages   slots.Supply[message]
	receiving  slots.Supply[rxMessage]
	events     slots.Supply[paddedEvent]
	transits   slots.Supply[router.Transit]
	forwarding slots.Supply[forwarding]
	_          [512]byte // nearly fills the page
}

// supplies are nil in a shard that has no page.
type supplies struct {
	messages   *slots.Supply[message]
	events     *slots.Supply[paddedEvent]
	transits   *slots.Supply[router.Transit]
	forwarding *slots.Supply[forwarding]
}

// newShard gives the first shard no page, since that is all that a small client has, and
// the others keep away from it.
func newShard(number int) *shard {
	if number == 0 {
		return new(shard)
	}
	p := new(shardPage)
	sh := &p.shard
	sh.receiving.Supply = &p.receiving
	sh.SetSupply(&p.paths)
	sh.ops.SetSupply(&p.operations)
	sh.supplies = supplies{&p.messages, &p.events, &p.transits, &p.forwarding}
	return sh
}

// dropSpares unlinks the spare messages, or one that shares a page with something in use
// would keep them all.
func (sh *shard) dropSpares() {
	for sh.spare != nil {
		m := sh.spare
		sh.spare, m.next = m.next, nil
	}
}
