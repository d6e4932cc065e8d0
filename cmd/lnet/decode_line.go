package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/wire"
)

// eventLine writes an event as key=value text or as JSON, with the same keys.
// It appends by hand, as a capture can hold many millions of events.
type eventLine struct {
	json bool
	b    []byte
}

func (l *eventLine) format(e *capture.Event) {
	l.b = l.b[:0]
	l.start(e)
	if e.Header != nil {
		l.message(e)
	}
	switch layer := e.Layer.(type) {
	case *capture.Acceptor:
		l.number("version", uint64(layer.Version))
	case *capture.Hello:
		l.hello(layer)
	case *capture.Frame:
		l.frame(layer)
	case *capture.O2IB:
		l.o2ib(layer)
	case *capture.O2IBReject:
		l.word("reason", layer.Why.String())
		l.params(layer.Params)
	}
	if e.Request != nil {
		l.number("request", uint64(e.Request.Packet))
	}
	if latency, ok := e.Latency(); ok {
		l.microseconds("latency_us", latency)
	}
	l.rpc(e)
	if e.Ping != nil {
		l.ping(e.Ping)
	}
	if e.Note != "" {
		l.text("note", e.Note)
	}
	if l.json {
		l.b = append(l.b, '}')
	}
	l.b = append(l.b, '\n')
}

// start writes when, what and between whom. Text gives addresses only where the
// NIDs do not say as much.
func (l *eventLine) start(e *capture.Event) {
	src, dst := e.NIDs()
	if l.json {
		l.b = append(e.Time.UTC().AppendFormat(append(l.b, `{"time":"`...), time.RFC3339Nano), '"')
		l.number("packet", uint64(e.Packet))
		l.word("type", e.Type)
		l.nid("src_nid", src)
		l.nid("dst_nid", dst)
	} else {
		l.b = append(strconv.AppendInt(l.b, int64(e.Packet), 10), ' ')
		l.b = append(e.Time.Local().AppendFormat(l.b, "15:04:05.000000 "), e.Type...)
		l.b = append(l.b, ' ')
		if src == (wire.NID{}) || dst == (wire.NID{}) {
			l.b = e.To.AppendTo(append(e.From.AppendTo(l.b), " > "...))
			l.nid("dst_nid", dst)
			return
		}
		l.b, _ = src.AppendText(l.b)
		l.b, _ = dst.AppendText(append(l.b, " > "...))
		if src.Addr() == e.From.Addr() && dst.Addr() == e.To.Addr() {
			return
		}
	}
	l.key("from")
	l.b = l.quote(e.From.AppendTo(l.quote(l.b)))
	l.key("to")
	l.b = l.quote(e.To.AppendTo(l.quote(l.b)))
}

func (l *eventLine) message(e *capture.Event) {
	h := e.Header
	if l.json || h.SrcPID != wire.LustrePID || h.DstPID != wire.LustrePID {
		l.pid("src_pid", h.SrcPID)
		l.pid("dst_pid", h.DstPID)
	}
	if e.Cut {
		if h.Type == wire.Put || h.Type == wire.Reply {
			l.number("length", uint64(h.PayloadLength))
		}
		l.flag("cut", true)
		return
	}
	// A response takes what its own header lacks from its request.
	request := h
	if isResponse := h.Type == wire.Ack || h.Type == wire.Reply; isResponse && e.Request != nil {
		request = &e.Request.Header
	} else if isResponse {
		request = nil
	}
	if request != nil {
		l.portal(request.Portal)
		l.bits("match_bits", request.MatchBits)
	} else if h.Type == wire.Ack {
		l.bits("match_bits", h.MatchBits)
	}
	l.number("length", uint64(max(h.PayloadLength, h.Length)))
	if h.Offset != 0 {
		l.number("offset", uint64(h.Offset))
	}
	if h.HdrData != 0 {
		l.bits("hdr_data", h.HdrData)
	}
	l.flag("ack_wanted", h.Type == wire.Put && !h.Handle.IsNone())
}

func (l *eventLine) portal(portal uint32) {
	l.number("portal", uint64(portal))
	if name := capture.PortalName(portal); name != "" && l.json {
		l.word("portal_name", name)
	} else if name != "" {
		l.b = append(append(append(l.b, '('), name...), ')')
	}
}

func (l *eventLine) hello(h *capture.Hello) {
	l.number("version", uint64(h.Version))
	l.word("conn_type", h.Type.String())
	l.pid("src_pid", h.Src.PID)
	l.number("incarnation", h.SrcIncarnation)
	l.flag("refused", h.Type == capture.ConnNone)
}

func (l *eventLine) frame(f *capture.Frame) {
	if f.IsKeepalive() {
		l.flag("keepalive", true)
		return
	}
	names := [2]string{"zc_request", "zc_ack"}
	if f.Noop {
		names[0] = "zc_ack_from"
	}
	for i, cookie := range f.Cookies {
		if cookie != 0 {
			l.number(names[i], cookie)
		}
	}
}

func (l *eventLine) o2ib(m *capture.O2IB) {
	switch m.Type {
	case capture.O2IBConnReq, capture.O2IBConnAck:
		l.number("incarnation", m.SrcStamp)
		l.params(m.Params)
	case capture.O2IBPutReq, capture.O2IBGetReq:
		l.word("frame", m.Type.String())
		l.bits("cookie", m.Cookie)
	case capture.O2IBPutAck:
		l.bits("cookie", m.Cookie)
		l.bits("dst_cookie", m.DstCookie)
	case capture.O2IBPutNak, capture.O2IBPutDone, capture.O2IBGetDone:
		l.bits("cookie", m.Cookie)
		l.key("status")
		l.b = strconv.AppendInt(l.b, int64(m.Status), 10)
	}
	if m.Credits != 0 {
		l.number("credits", uint64(m.Credits))
	}
}

func (l *eventLine) params(p capture.ConnParams) {
	l.number("queue_depth", uint64(p.QueueDepth))
	l.number("max_frags", uint64(p.MaxFrags))
	l.number("max_msg_size", uint64(p.MaxMsgSize))
}

func (l *eventLine) ping(p *wire.PingInfo) {
	l.word("features", p.Features.String())
	l.number("sequence", uint64(p.Sequence))
	l.nidList("nids", p.NIs, func(wire.PingNI) bool { return true })
	l.nidList("down_nids", p.NIs, func(ni wire.PingNI) bool { return ni.Status != wire.StatusUp })
}

func (l *eventLine) nidList(key string, nis []wire.PingNI, wanted func(wire.PingNI) bool) {
	var list []byte
	for _, ni := range nis {
		if wanted(ni) {
			list = l.quote(fmt.Append(l.quote(append(list, ',')), ni.NID))
		}
	}
	if len(list) > 0 {
		l.key(key)
		l.b = fmt.Appendf(l.b, "[%s]", list[1:])
	}
}

func (l *eventLine) key(key string) {
	if l.json {
		l.b = append(append(append(l.b, `,"`...), key...), `":`...)
	} else {
		l.b = append(append(append(l.b, ' '), key...), '=')
	}
}

func (l *eventLine) quote(b []byte) []byte {
	if l.json {
		return append(b, '"')
	}
	return b
}

// word writes a value that needs no escaping.
func (l *eventLine) word(key, value string) {
	l.key(key)
	l.b = l.quote(append(l.quote(l.b), value...))
}

// text writes printable text, which Go and JSON quote alike.
func (l *eventLine) text(key, value string) {
	l.key(key)
	l.b = strconv.AppendQuote(l.b, value)
}

func (l *eventLine) microseconds(key string, d time.Duration) {
	l.key(key)
	l.b = strconv.AppendFloat(l.b, float64(d)/1e3, 'f', -1, 64)
}

func (l *eventLine) nid(key string, nid wire.NID) {
	if nid != (wire.NID{}) {
		l.key(key)
		l.b, _ = nid.AppendText(l.quote(l.b))
		l.b = l.quote(l.b)
	}
}

func (l *eventLine) pid(key string, pid wire.PID) {
	if l.json {
		l.number(key, uint64(pid))
	} else {
		l.word(key, pid.String())
	}
}

func (l *eventLine) number(key string, v uint64) {
	l.key(key)
	l.b = strconv.AppendUint(l.b, v, 10)
}

// bits writes a number that people read in hexadecimal.
func (l *eventLine) bits(key string, v uint64) {
	if l.json {
		l.number(key, v)
		return
	}
	l.key(key)
	l.b = strconv.AppendUint(append(l.b, "0x"...), v, 16)
}

func (l *eventLine) flag(key string, set bool) {
	if set && l.json {
		l.key(key)
		l.b = append(l.b, "true"...)
	} else if set {
		l.b = append(append(l.b, ' '), key...)
	}
}
