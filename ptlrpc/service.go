package ptlrpc

import (
	"fmt"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// Service is how one kind of server is reached.
type Service struct {
	// IOPortal takes the requests that move file data or directory pages, and
	// RequestPortal the others.
	RequestPortal, IOPortal, ReplyPortal, BulkPortal uint32
	Connect, Disconnect                              rpcwire.Opcode
	// Flavor is null security, with the kind of client in its top byte.
	Flavor uint32
	// Flags and Flags2 are the connect flags to ask for.
	Flags, Flags2 uint64
}

// Connect flags, for ConnectData.Flags.
const (
	ConnectReadOnly      = 0x1
	ConnectMDS           = 0x4
	ConnectServerLock    = 0x10
	ConnectVersion       = 0x20
	ConnectACL           = 0x80
	ConnectInodeBits     = 0x1000
	ConnectAttrByFID     = 0x4000
	ConnectBulkSize      = 0x40000
	ConnectAdaptive      = 0x1000000
	ConnectMDSToMDS      = 0x4000000
	ConnectFID           = 0x40000000
	ConnectLayoutV3      = 0x100000000
	ConnectFull20        = 0x1000000000
	Connect64BitHash     = 0x4000000000
	ConnectImperative    = 0x10000000000
	ConnectJobStats      = 0x20000000000
	ConnectLightweight   = 0x1000000000000
	ConnectStripedDirs   = 0x400000000000000
	ConnectBulkMatchBits = 0x2000000000000000
	ConnectFlags2        = 0x8000000000000000

	// These are for ConnectData.Flags2. Connect2ReplyMatchBits has replies sent to
	// the request's Body.MatchBits instead of its xid.
	Connect2Overstriping    = 0x10
	Connect2ReplyMatchBits  = 0x100000
	Connect2ImplicitInherit = 0x20000000

	commonFlags = ConnectVersion | ConnectAdaptive | ConnectFull20 | ConnectBulkMatchBits
	targetFlags = commonFlags | ConnectFID | ConnectBulkSize | ConnectJobStats
)

var (
	// MGS is a management server, whose target is named "MGS".
	MGS = Service{
		RequestPortal: rpcwire.PortalMGSRequest, ReplyPortal: rpcwire.PortalMGCReply, BulkPortal: rpcwire.PortalMGSBulk,
		Connect: rpcwire.MGSConnect, Disconnect: rpcwire.MGSDisconnect, Flavor: 3 << 24, Flags: commonFlags | ConnectImperative,
	}
	// MDT is a metadata server, whose targets have names like "lab-MDT0000_UUID".
	MDT = Service{
		RequestPortal: rpcwire.PortalMDSRequest, IOPortal: rpcwire.PortalMDSReadpage,
		ReplyPortal: rpcwire.PortalMDCReply, BulkPortal: rpcwire.PortalMDSBulk,
		Connect: rpcwire.MDSConnect, Disconnect: rpcwire.MDSDisconnect,
		Flags:  targetFlags | ConnectACL | ConnectInodeBits | ConnectAttrByFID | ConnectLayoutV3 | Connect64BitHash | ConnectStripedDirs | ConnectFlags2,
		Flags2: Connect2Overstriping | Connect2ImplicitInherit,
	}
	// OST is an object server, whose targets have names like "lab-OST0000_UUID".
	OST = Service{
		RequestPortal: rpcwire.PortalOSTRequest, IOPortal: rpcwire.PortalOSTIO,
		ReplyPortal: rpcwire.PortalOSCReply, BulkPortal: rpcwire.PortalOSTBulk,
		Connect: rpcwire.OSTConnect, Disconnect: rpcwire.OSTDisconnect, Flags: targetFlags | ConnectServerLock,
	}
	// Callbacks is what a client serves: a server's requests about its locks.
	Callbacks = Service{RequestPortal: rpcwire.PortalLDLMCBRequest, ReplyPortal: rpcwire.PortalLDLMCBReply}
)

// portals returns where a request goes, and where its reply comes.
func (s *Service) portals(op rpcwire.Opcode) (request, reply uint32) {
	switch op {
	case rpcwire.OSTRead, rpcwire.OSTWrite, rpcwire.OSTPunch, rpcwire.MDSReadpage, rpcwire.MDSClose:
		if s.IOPortal != 0 {
			return s.IOPortal, s.ReplyPortal
		}
	case rpcwire.LDLMCancel, rpcwire.LDLMConvert:
		return rpcwire.PortalLDLMCancelRequest, rpcwire.PortalLDLMCancelReply
	case rpcwire.FLDQuery, rpcwire.FLDRead:
		return rpcwire.PortalFLDRequest, rpcwire.PortalMDCReply
	case rpcwire.SeqQuery:
		return rpcwire.PortalSeqMetadata, rpcwire.PortalMDCReply
	}
	return s.RequestPortal, s.ReplyPortal
}

// Version is a Lustre release.
type Version uint32

// ClientVersion is the release that a Client claims to be.
const ClientVersion Version = 0x02110000

func (v Version) String() string {
	return fmt.Sprintf("%d.%d.%d.%d", byte(v>>24), byte(v>>16), byte(v>>8), byte(v))
}

// ConnectData is what both sides say of themselves (obd_connect_data). It has the
// wire's layout. Most fields count only with their flag.
type ConnectData struct {
	Flags            uint64
	Version          Version
	Grant            uint32
	Index            uint32
	BulkSize         uint32 // the most bytes in one RPC
	InodeBits        uint64
	GrantBlockBits   uint8
	GrantInodeBits   uint8
	GrantTaxKiB      uint16
	GrantMaxBlocks   uint32
	Transno          uint64
	Group            uint32
	ChecksumTypes    uint32
	MaxLayoutSize    uint32
	Instance         uint32
	MaxObjectSize    uint64
	MaxModifyingRPCs uint16
	Policy           uint8
	_                [5]byte
	Flags2           uint64
	CompressionTypes uint64
	_                [96]byte
}

// ConnectData returns what a Client of the service says by default.
func (s Service) ConnectData() ConnectData {
	const allInodeBits = 0x7f
	data := ConnectData{Flags: s.Flags, Flags2: s.Flags2, Version: ClientVersion, BulkSize: MaxBulk}
	if s.Flags&ConnectInodeBits != 0 {
		data.InodeBits = allInodeBits
	}
	return data
}

// has2 reports whether the second word of flags counts, and has flag.
func (d *ConnectData) has2(flag uint64) bool { return d.Flags&ConnectFlags2 != 0 && d.Flags2&flag != 0 }
