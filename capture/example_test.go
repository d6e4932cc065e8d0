package capture_test

import (
	"bytes"
	"fmt"
	"log"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/wire"
)

var client, server = wire.MustParseNID("192.0.2.1@tcp"), wire.MustParseNID("192.0.2.2@tcp")

// This writes a capture of a PUT and its ACK, and reads it back.
func ExampleDecode() {
	var file bytes.Buffer
	w, err := capture.NewWriter(&file)
	if err != nil {
		log.Fatal(err)
	}
	start := time.Now()
	put := wire.Header{Type: wire.Put, Src: client, Dst: server, Portal: 8, PayloadLength: 5}
	if err := w.WriteMessage(start, &put, []byte("hello")); err != nil {
		log.Fatal(err)
	}
	ack := wire.Header{Type: wire.Ack, Src: server, Dst: client, Length: 5}
	if err := w.WriteMessage(start.Add(80*time.Microsecond), &ack, nil); err != nil {
		log.Fatal(err)
	}

	summary, err := capture.Decode(&file, func(e *capture.Event) error {
		if e.Request != nil {
			fmt.Println(e.Type, "from", capture.PortalName(e.Request.Header.Portal), "after", e.Time.Sub(e.Request.Time))
		} else {
			fmt.Println(e.Type)
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%+v\n", summary.Messages)
	// Output:
	// ACCEPTOR
	// HELLO
	// HELLO
	// PUT
	// ACK from OST_BULK after 80µs
	// {Put:1 Get:0 Ack:1 Reply:0 Bytes:5}
}

// This crafts a frame that asks for a zero-copy acknowledgement, and decodes it.
func ExampleFrame() {
	b := gopacket.NewSerializeBuffer()
	frame := &capture.Frame{Cookies: [2]uint64{2, 0}, Header: wire.Header{Type: wire.Put, Src: client, Dst: server}}
	if err := gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, frame, gopacket.Payload("hello")); err != nil {
		log.Fatal(err)
	}

	packet := gopacket.NewPacket(b.Bytes(), capture.LayerTypeSock, gopacket.Default)
	decoded := packet.Layer(capture.LayerTypeFrame).(*capture.Frame)
	fmt.Printf("%d bytes: %s %q\n", len(b.Bytes()), decoded.Header.Type, decoded.Payload)
	// Output: 101 bytes: PUT "hello"
}

func ExampleRegisterPorts() {
	capture.RegisterPorts()
	fmt.Println(layers.TCPPort(988).LayerType() == capture.LayerTypeSock, layers.UDPPort(4791).LayerType() == capture.LayerTypeRoCE)
	// Output: true true
}
