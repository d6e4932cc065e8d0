package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

func printSummaryText(w io.Writer, s *capture.Summary) error {
	m := s.Messages
	fmt.Fprintf(w, "%d packets in %s: %d PUT, %d GET, %d ACK, %d REPLY, %s of payload\n",
		s.Packets, units.Duration(s.End.Sub(s.Start)), m.Put, m.Get, m.Ack, m.Reply, units.Bytes(m.Bytes))
	if len(s.Peers) == 0 {
		return nil
	}
	fmt.Fprintln(w)
	table := newTable(w, "NID\tPUT\tGET\tACK\tREPLY\tSENT\tRECEIVED\tRESPONSE p50/p99/max\tRPC p50/p99/max\tUNANSWERED")
	unanswered := 0
	for _, p := range s.Peers {
		name := p.NID.String()
		if p.NID == (wire.NID{}) {
			name = "others"
		}
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%s\t%s\t%s\t%s\t%d\n", name, p.Sent.Put, p.Sent.Get, p.Sent.Ack, p.Sent.Reply,
			units.Bytes(p.Sent.Bytes), units.Bytes(p.Received.Bytes), latencyText(p.Responses), latencyText(p.RPCs), p.Unanswered)
		unanswered += p.Unanswered
	}
	if err := cmp.Or(table.Flush(), printCallsText(w, s)); err != nil || unanswered == 0 {
		return err
	}
	fmt.Fprintf(w, "\nUnanswered requests (%d of %d):\n", len(s.Unanswered), unanswered)
	var line eventLine
	for _, r := range s.Unanswered {
		h := &r.Header
		line.b = fmt.Appendf(line.b[:0], "%d %s %s %s > %s", r.Packet, r.Time.Local().Format("15:04:05.000000"), h.Type, h.Src, h.Dst)
		line.message(&capture.Event{Header: h})
		fmt.Fprintf(w, "%s, %s before the end\n", line.b, units.Duration(s.End.Sub(r.Time)))
	}
	return nil
}

func latencyText(l capture.Latency) string {
	if l.Count == 0 {
		return "-"
	}
	return durationsText(l.P50, l.P99, l.Max)
}

func printSummaryJSON(w io.Writer, s *capture.Summary) error {
	peers, unanswered := []lnetyaml.Map{}, []lnetyaml.Map{}
	for _, p := range s.Peers {
		var m lnetyaml.Map
		m.Add("nid", p.NID)
		m.Add("sent", countsJSON(p.Sent))
		m.Add("received", countsJSON(p.Received))
		m.AddFilled("latency_us", latencyJSON(p.Responses))
		m.AddFilled("rpc_latency_us", latencyJSON(p.RPCs))
		m.Add("unanswered", p.Unanswered)
		peers = append(peers, m)
	}
	for _, r := range s.Unanswered {
		var m lnetyaml.Map
		m.Add("time", r.Time.UTC().Format(time.RFC3339Nano))
		m.Add("packet", r.Packet)
		m.Add("type", r.Header.Type.String())
		m.Add("src_nid", r.Header.Src)
		m.Add("dst_nid", r.Header.Dst)
		m.Add("portal", r.Header.Portal)
		m.Add("match_bits", r.Header.MatchBits)
		unanswered = append(unanswered, m)
	}
	var doc lnetyaml.Map
	doc.Add("packets", s.Packets)
	doc.Add("seconds", s.End.Sub(s.Start).Seconds())
	doc.Add("messages", countsJSON(s.Messages))
	doc.Add("peers", peers)
	doc.Add("unanswered", unanswered)
	addCallsJSON(&doc, s)
	return json.NewEncoder(w).Encode(doc)
}

func countsJSON(c capture.Counts) (m lnetyaml.Map) {
	m.Add("put", c.Put)
	m.Add("get", c.Get)
	m.Add("ack", c.Ack)
	m.Add("reply", c.Reply)
	m.Add("bytes", c.Bytes)
	return m
}

func latencyJSON(l capture.Latency) (m lnetyaml.Map) {
	if l.Count > 0 {
		m.Add("count", l.Count)
		m.Add("min", units.Microseconds(l.Min))
		m.Add("p50", units.Microseconds(l.P50))
		m.Add("p99", units.Microseconds(l.P99))
		m.Add("max", units.Microseconds(l.Max))
	}
	return m
}
