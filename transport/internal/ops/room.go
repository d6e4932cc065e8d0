package ops

import "github.com/lnetgo/lnetgo/internal/share"

// Room bounds the number and the bytes of a node's operations. Callers that wait for
// room get it in the order of their coming. It is safe for concurrent use.
type Room struct{ pools [2]share.Pool }

// Stock is a shard's cache of room.
type Stock [2]share.Stock

// Init sets the limits.
func (r *Room) Init(operations int, bytes int64) {
	r.pools[0].Init(share.Rules{Limit: int64(operations)})
	r.pools[1].Init(share.Rules{Limit: bytes})
}

// bytes returns the claim for an operation's data. One that is larger than the limit
// may run alone.
func (r *Room) bytes(length int) share.Claim {
	return share.Claim{Units: min(int64(length), r.pools[1].Limit())}
}

var one = share.Claim{Units: 1}

// Take makes room for an operation, unless there is none or a caller waits for it.
func (r *Room) Take(stock *Stock, length int) bool {
	if !r.pools[0].TakeStocked(&stock[0], 1) && !r.pools[0].Take(&stock[0], one, 0) {
		return false
	}
	if bytes := r.bytes(length); !r.pools[1].TakeStocked(&stock[1], bytes.Units) && !r.pools[1].Take(&stock[1], bytes, 0) {
		wake(r.pools[0].Give(&stock[0], one, 0, false))
		return false
	}
	return true
}

// Cancel returns room that Wait has made, and that no operation has used.
func (r *Room) Cancel(length int) {
	wake(r.pools[0].Give(nil, one, 0, false))
	wake(r.pools[1].Give(nil, r.bytes(length), 0, false))
}

// Give returns the room of an operation.
func (r *Room) Give(stock *Stock, length int) {
	if !r.pools[0].GiveStocked(&stock[0], 1) {
		wake(r.pools[0].Give(&stock[0], one, 0, true))
	}
	if bytes := r.bytes(length); !r.pools[1].GiveStocked(&stock[1], bytes.Units) {
		wake(r.pools[1].Give(&stock[1], bytes, 0, true))
	}
}

// Wait is Take for a caller that can block. It returns false if done is closed first.
func (r *Room) Wait(done <-chan struct{}, length int) bool {
	if !await(&r.pools[0], one, done) {
		return false
	}
	if !await(&r.pools[1], r.bytes(length), done) {
		wake(r.pools[0].Give(nil, one, 0, false))
		return false
	}
	return true
}

func await(pool *share.Pool, c share.Claim, done <-chan struct{}) bool {
	turn := make(chan struct{})
	waiter := &share.Waiter{Claim: c, Owner: turn}
	wake(pool.Wait(waiter, 0))
	select {
	case <-turn:
		return true
	case <-done:
	}
	canceled, woken := pool.Cancel(waiter, 0)
	if !canceled {
		woken = pool.Give(nil, c, 0, false)
	}
	wake(woken)
	return false
}

// Flush returns a shard's stock.
func (r *Room) Flush(stock *Stock) {
	for i := range r.pools {
		wake(r.pools[i].Flush(&stock[i], 0))
	}
}

// Stocked reports whether a shard may have stocked room since the last call.
func (r *Room) Stocked() bool {
	count, bytes := r.pools[0].Stocked(), r.pools[1].Stocked()
	return count || bytes
}

func wake(woken share.Woken) {
	for woken.Any() {
		close(woken.Next().Owner.(chan struct{}))
	}
}
