package main

import (
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// slowestShown is how many of the slowest RPCs the text lists.
const slowestShown = 10

func opcodeName(op rpcwire.Opcode) string {
	if op == capture.UnknownOpcode {
		return "unknown"
	}
	return op.String()
}

// rpc writes what an event says of a Lustre RPC, or of the RPC whose bulk it is.
func (l *eventLine) rpc(e *capture.Event) {
	if e.RPC == nil {
		if e.Call != nil {
			l.number("bulk_of", uint64(e.Call.Packet))
		}
		return
	}
	kind, body := e.RPC.Kind, e.RPC.Body
	l.word("rpc_opcode", opcodeName(e.Opcode()))
	l.word("rpc_kind", string(kind))
	switch {
	case body == nil:
	case kind == capture.RPCRequest:
		l.flag("rpc_resent", body.Flags&rpcwire.FlagResent != 0)
	default:
		l.key("rpc_status")
		if l.b = strconv.AppendInt(l.b, int64(body.Status), 10); body.Status < 0 {
			l.word("rpc_error", rpcwire.Errno(-body.Status).Name())
		}
		if kind == capture.RPCEarlyReply {
			l.number("rpc_timeout", uint64(body.Timeout))
		}
	}
	c := e.Call
	if c != nil && c.JobID != "" {
		l.text("rpc_job_id", c.JobID)
	}
	if c != nil && c.HasBulk && c.Answered && kind != capture.RPCRequest {
		before, during, after := c.Phases()
		l.microseconds("before_bulk_us", before)
		l.microseconds("in_bulk_us", during)
		l.microseconds("after_bulk_us", after)
	}
}

func printCallsText(w io.Writer, s *capture.Summary) error {
	if len(s.Opcodes) == 0 {
		return nil
	}
	fmt.Fprintln(w)
	table := newTable(w, "RPC\tANSWERED\tFAILED\tOUTSTANDING\tEARLY\tRESENT\tLATENCY p50/p99/max\tBULK before/in/after p50")
	outstanding := 0
	for _, o := range s.Opcodes {
		bulk := "-"
		if o.InBulk.Count > 0 {
			bulk = durationsText(o.BeforeBulk.P50, o.InBulk.P50, o.AfterBulk.P50)
		}
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%s\t%s\n", opcodeName(o.Opcode), o.Latency.Count, o.Failed, o.Outstanding,
			o.EarlyReplies, o.Resends, latencyText(o.Latency), bulk)
		outstanding += o.Outstanding
	}
	if err := table.Flush(); err != nil {
		return err
	}
	if len(s.Slowest) > 0 {
		if err := listCalls(w, "Slowest RPCs", s.Slowest[:min(len(s.Slowest), slowestShown)]); err != nil {
			return err
		}
	}
	if outstanding == 0 {
		return nil
	}
	return listCalls(w, fmt.Sprintf("RPCs with no reply by the end of the capture (%d of %d)", len(s.Outstanding), outstanding), s.Outstanding)
}

func listCalls(w io.Writer, title string, calls []capture.Call) error {
	fmt.Fprintf(w, "\n%s:\n", title)
	table := newTable(w, "PACKET\tRPC\tCLIENT\tSERVER\tTIME\tBULK before/in/after\tSTATUS\tJOB")
	for _, c := range calls {
		bulk, status, job := "-", "-", "-"
		if c.HasBulk {
			bulk = durationsText(c.Phases())
		}
		if c.Status < 0 {
			status = "-" + rpcwire.Errno(-c.Status).Name()
		} else if c.Answered && c.Opcode != capture.UnknownOpcode {
			status = strconv.Itoa(int(c.Status))
		}
		if c.JobID != "" {
			job = c.JobID
		}
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", c.Packet, opcodeName(c.Opcode), c.Client, c.Server, units.Duration(c.Duration), bulk, status, job)
	}
	return table.Flush()
}

func durationsText(a, b, c time.Duration) string {
	return units.Duration(a) + "/" + units.Duration(b) + "/" + units.Duration(c)
}

func addCallsJSON(doc *lnetyaml.Map, s *capture.Summary) {
	opcodes := []lnetyaml.Map{}
	for _, o := range s.Opcodes {
		var m lnetyaml.Map
		m.Add("rpc_opcode", opcodeName(o.Opcode))
		m.Add("answered", o.Latency.Count)
		m.Add("failed", o.Failed)
		m.Add("outstanding", o.Outstanding)
		m.Add("early_replies", o.EarlyReplies)
		m.Add("resends", o.Resends)
		m.AddFilled("latency_us", latencyJSON(o.Latency))
		m.AddFilled("before_bulk_us", latencyJSON(o.BeforeBulk))
		m.AddFilled("in_bulk_us", latencyJSON(o.InBulk))
		m.AddFilled("after_bulk_us", latencyJSON(o.AfterBulk))
		opcodes = append(opcodes, m)
	}
	doc.Add("rpc_opcodes", opcodes)
	doc.Add("rpc_slowest", callsJSON(s.Slowest))
	doc.Add("rpc_outstanding", callsJSON(s.Outstanding))
}

func callsJSON(calls []capture.Call) []lnetyaml.Map {
	list := []lnetyaml.Map{}
	for _, c := range calls {
		var m lnetyaml.Map
		m.Add("rpc_opcode", opcodeName(c.Opcode))
		m.Add("packet", c.Packet)
		m.Add("client_nid", c.Client)
		m.Add("server_nid", c.Server)
		m.Add("seconds", c.Duration.Seconds())
		m.Add("early_replies", c.EarlyReplies)
		m.Add("resends", c.Resends)
		if c.Answered && c.Opcode != capture.UnknownOpcode {
			m.Add("rpc_status", c.Status)
		}
		if c.JobID != "" {
			m.Add("rpc_job_id", c.JobID)
		}
		if before, during, after := c.Phases(); c.HasBulk {
			m.Add("before_bulk_us", units.Microseconds(before))
			m.Add("in_bulk_us", units.Microseconds(during))
			m.Add("after_bulk_us", units.Microseconds(after))
		}
		list = append(list, m)
	}
	return list
}
