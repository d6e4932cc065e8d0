package rdma

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Neither credits nor RNR can hold back an RDMA write, and an adapter sends a whole
// one at line rate. RoCE in software has only its receive buffer to catch that in.
// So on such a device a sink is opened only within the device's budget of bytes.

// budgetLease is how long a sink counts against the budget. A peer that has not
// filled it by then is too slow to overflow the buffer, and must not hold others up.
const budgetLease = 250 * time.Millisecond

var errNoBudget = errors.New("the receive buffer is promised to other transfers")

// takeBudget reports whether t's sink may be opened. With wait, the connection is
// woken when it should try again.
func (c *conn) takeBudget(t *transfer, wait bool) bool {
	budget := c.adapter.budget
	if budget == nil || t.budgeted > 0 {
		return true
	}
	var waiter verbs.Waiter
	if wait {
		waiter = c
	}
	ok := budget.Take(t.data.Len(), waiter)
	if ok {
		t.budgeted = t.data.Len()
		if t.budgeted > budget.Limit() {
			c.adapter.warnOfBudget.Do(c.warnOfSmallBuffer)
		}
	}
	if wait {
		c.awaitsBudget = !ok
	}
	return ok
}

// warnOfSmallBuffer names the cure for slow transfers. conn.mu is held, and a log may block.
func (c *conn) warnOfSmallBuffer() {
	n, room := c.ni, c.adapter.budget.Limit()
	n.workers.Go(func() {
		n.log.Warn("the receive buffer cannot hold one whole transfer, so packets may be lost and resent",
			"bytes", room, "cure", "run `sysctl -w net.core.rmem_max=16777216`, or grant CAP_NET_ADMIN")
	})
}

func (c *conn) returnBudget(t *transfer) {
	if t.budgeted > 0 {
		c.adapter.budget.Return(t.budgeted)
		t.budgeted = 0
	}
}

// leaveBudgetQueue gives up a place in line that no transfer needs any more.
func (c *conn) leaveBudgetQueue() {
	if c.awaitsBudget {
		c.awaitsBudget = false
		c.adapter.budget.Leave(c)
	}
}
