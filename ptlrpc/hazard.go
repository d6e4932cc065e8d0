package ptlrpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// ErrHarmful means that a request was not sent, because it is known to harm a
// server. The message names the Hazard.
var ErrHarmful = errors.New("refused as harmful")

// Hazard names a kind of request that harms a server or its other clients. A
// Client sends it only if Dialer.Allow lists it.
type Hazard string

// The hazards.
const (
	// LongConfigName is an MGS_CONFIG_READ whose file system name is too long. An
	// MGS copies it into 16 bytes of its stack without checking.
	LongConfigName Hazard = "long-config-name"
	// UnknownFileSystem is an MGS_CONFIG_READ for a file system whose log this
	// client has not opened. An MGS creates a record and a log for an unknown name.
	UnknownFileSystem Hazard = "unknown-file-system"
	// ConfigSizes is an MGS_CONFIG_READ with odd sizes of units or NIDs. An MGS lays
	// out its answer by them, and asserts on the result.
	ConfigSizes Hazard = "config-sizes"
	// ConfigChange is a request that rewrites an MGS's configuration logs.
	ConfigChange Hazard = "config-change"
	// NoImperativeRecovery is a connect to an MGS without ConnectImperative. It turns
	// off fast recovery for each file system whose log the client opens.
	NoImperativeRecovery Hazard = "no-imperative-recovery"
	// NoImplicitInherit is a connect to an MDT without Connect2ImplicitInherit. The
	// MDT then changes how every client's directories inherit their default layout.
	NoImplicitInherit Hazard = "no-implicit-inherit"
	// ServerIdentity is a connect with the flags of another server. It can displace
	// that server's connection, and is counted in a recovery.
	ServerIdentity Hazard = "server-identity"
	// BulkMismatch is a request for other bulk than it offers. A service thread waits
	// for the missing pieces with the object locked.
	BulkMismatch Hazard = "bulk-mismatch"
	// UnansweredLocks is an LDLM_ENQUEUE without Dialer.Callbacks. Other clients
	// wait for the lock until the server evicts this one.
	UnansweredLocks Hazard = "unanswered-locks"
)

// Hazards returns every Hazard, for a fuzzer that has a server of its own.
func Hazards() []Hazard {
	return []Hazard{
		LongConfigName, UnknownFileSystem, ConfigSizes, ConfigChange, NoImperativeRecovery, NoImplicitInherit,
		ServerIdentity, BulkMismatch, UnansweredLocks,
	}
}

// guard judges the message as it will be sent.
func (c *Client) guard(m *rpcwire.Message, r *Request) error {
	for _, hazard := range c.hazardsOf(m, r) {
		if !slices.Contains(c.options.Allow, hazard) {
			return fmt.Errorf("%w: %s; Dialer.Allow can permit it", ErrHarmful, hazard)
		}
	}
	return nil
}

// hazardsOf finds none in a request whose buffers are missing or short, which a
// server refuses safely.
func (c *Client) hazardsOf(m *rpcwire.Message, r *Request) (found []Hazard) {
	add := func(hazard Hazard, present bool) {
		if present {
			found = append(found, hazard)
		}
	}
	switch op := m.Body.Opcode; op {
	case rpcwire.MGSConnect, rpcwire.MDSConnect, rpcwire.OSTConnect:
		if len(m.Buffers) > 3 {
			// A server takes short connect data, as from an old client.
			var data ConnectData
			_, _ = binary.Decode(slices.Concat(m.Buffers[3], make([]byte, binary.Size(data))), m.Order(), &data)
			// The target's name decides who is reached, whatever the opcode.
			target := rpcwire.Text(m.Buffers[0])
			add(NoImperativeRecovery, (op == rpcwire.MGSConnect || target == mgsTarget) && data.Flags&ConnectImperative == 0)
			add(NoImplicitInherit, (op == rpcwire.MDSConnect || strings.Contains(target, "-MDT")) && !data.has2(Connect2ImplicitInherit))
			add(ServerIdentity, data.Flags&(ConnectMDS|ConnectMDSToMDS|ConnectLightweight) != 0)
		}
	case rpcwire.MGSTargetReg, rpcwire.MGSTargetDel, rpcwire.MGSSetInfo:
		add(ConfigChange, true)
	case rpcwire.MGSConfigRead:
		var config ConfigRequest
		if m.Unpack(0, &config) == nil && config.Type == ConfigTargets {
			name := rpcwire.Text(config.Name[:])
			c.mu.Lock()
			known := slices.Contains(c.fileSystems, fileSystemOf(name))
			c.mu.Unlock()
			add(LongConfigName, len(fileSystemOf(name)) > longestName || len(name) == len(config.Name))
			add(UnknownFileSystem, !known)
			sane := config.UnitBits >= 12 && config.UnitBits <= 20 && (config.NIDSize == 0 || config.NIDSize == largeNIDSize)
			size := uint64(config.Units) << config.UnitBits
			add(ConfigSizes, !sane || size == 0 || size > 1<<20)
			add(BulkMismatch, sane && (r.BulkOut || uint64(len(r.Bulk)) < size || Pieces(len(r.Bulk)) != 1))
		}
	case rpcwire.MDSReadpage:
		add(BulkMismatch, r.BulkOut || len(r.Bulk) == 0)
	case rpcwire.OSTRead, rpcwire.OSTWrite:
		add(BulkMismatch, !offersItsBulk(m, r))
	case rpcwire.LDLMEnqueue:
		add(UnansweredLocks, c.options.Callbacks == nil)
	}
	return found
}

// fileSystemOf returns the part of a log's name that an MGS takes for the file system's.
func fileSystemOf(log string) string { return log[:max(strings.LastIndexByte(log, '-'), 0)] }

// offersItsBulk reports whether a read or write describes the memory that r posts.
func offersItsBulk(m *rpcwire.Message, r *Request) bool {
	const extentSize, inline = 16, 0x400000
	var object Object
	var transfer Transfer
	if m.Unpack(0, &object) != nil || m.Unpack(1, &transfer) != nil || len(m.Buffers) < 3 {
		return true
	}
	extents := m.Buffers[2]
	if uint64(transfer.Extents)*extentSize > uint64(len(extents)) {
		return false
	}
	if object.Valid&ValidFlags != 0 && object.Flags&inline != 0 {
		return true
	}
	var total uint64
	for i := range int(transfer.Extents) {
		total += uint64(m.Order().Uint32(extents[i*extentSize+8:]))
	}
	pieces := m.Body.MatchBits&uint64(transfer.pieceMask()) + 1
	return total == uint64(len(r.Bulk)) && pieces == uint64(Pieces(len(r.Bulk))) && r.BulkOut == (m.Body.Opcode == rpcwire.OSTWrite)
}
