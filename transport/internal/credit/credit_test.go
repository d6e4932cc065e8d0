package credit

import (
	"testing"

	"github.com/lnetgo/lnetgo/transport/internal/list"
)

type sender struct{ link list.Link[sender] }

func TestCreditsPassToWaitersInOrder(t *testing.T) {
	var g Gate[sender]
	g.Resize(2)
	senders := make([]sender, 5)
	for i := range senders {
		if granted := g.Take(&senders[i].link, &senders[i]); granted != (i < 2) || g.Balance() != 1-i {
			t.Fatalf("sender %d: granted %v, balance %d", i, granted, g.Balance())
		}
	}
	g.Leave(&senders[3].link)
	for i, want := range []*sender{&senders[2], &senders[4], nil, nil} {
		if g.Return() != want {
			t.Errorf("return %d went to another", i)
		}
	}
	if g.Balance() != g.Total() || g.Lowest() != -3 {
		t.Errorf("the balance is %d, and was %d", g.Balance(), g.Lowest())
	}
	defer func() {
		if recover() == nil {
			t.Error("a credit was returned twice")
		}
	}()
	g.Return()
}
