// Package backend holds what the network backends have in common: the limits on
// connections and their counters, callbacks that must come in order, the check of
// an outgoing message, and the back-off after a failed dial.
//
// Handshakes, keepalives and the detection of silence differ with the protocol,
// and stay in each backend.
package backend

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// CheckTx refuses a message that would make a peer close its connections.
func CheckTx(tx *lnd.Tx) error {
	if int(tx.Header.PayloadLength) != tx.Payload.Len() {
		return fmt.Errorf("%w: it announces %d bytes and has %d", wire.ErrBadHeader, tx.Header.PayloadLength, tx.Payload.Len())
	}
	return tx.Header.Validate()
}

// CheckSmallNIDs refuses a message that a header with 64-bit NIDs cannot carry.
func CheckSmallNIDs(tx *lnd.Tx) error {
	if tx.Header.Src.IsLarge() || tx.Header.Dst.IsLarge() {
		return wire.ErrLargeNID
	}
	return nil
}

// Unsendable returns the result of a message that a check refused. The fault is
// the message's own, so no interface is charged and it is not resent.
func Unsendable(err error) lnd.Result {
	return lnd.Result{Status: lnd.Unexpected, Err: &lnd.Error{Stage: lnd.StageTransfer, Err: err}}
}
