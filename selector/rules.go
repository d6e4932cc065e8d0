package selector

// This file lists the numbered rules that comments and test names cite, here and in
// package transport. They follow Lustre's LNet Health design. To run a rule's tests:
//
//	go test -run 'Test(.*_)?S13_' ./selector ./transport
//
// A test with an F number replays a failure from Lustre's own tests and bug reports.
//
// # Peers that are not Multi-Rail
//
//	S7        A direct message goes only to the peer NI that it names.
//	S15       A routed message goes to an NI of a live route's gateway.
//	S8, S16   A healthy next hop is used for first attempts and for resends.
//	S9, S17   An unhealthy one still gets first attempts, unless another gateway is healthy.
//	S10, S18  A resend to an unhealthy next hop fails.
//	S12, S20  The first message makes the best healthy local NI the preferred NI. A peer has
//	          one for each of its networks. For a routed message it is the destination's.
//	S11, S19  A healthy preferred NI is used, even if it ranks lower or its path is silent.
//	S13, S21  With an unhealthy preferred NI the send fails, and the preference stays.
//	S14       The application can read, set and clear the preferred NI.
//	S22       With Repin, a healthy NI replaces the unhealthy preferred NI of a direct peer.
//	S45       If no local NI is healthy, the send fails and those NIs are probed.
//	S46       The preference does not move back when the former NI recovers.
//
// Unlike in the design, a preferred NI lapses when it is removed, so that removing an
// interface drops nothing. A full node's pings and pushes ignore the preferred NI.
//
// # Multi-Rail peers, and given sources
//
//	S41       All paths on shared networks are ranked. They beat every route, whatever their
//	          health, unless all our NIs on those networks are down.
//	S42       Routes and their gateways' NIs are ranked. The destination is the NID named,
//	          or another of the peer's if that one is down or has no route.
//	S36       The order of ranking is that of the fields in rank.go. Both ends are summed, so
//	          that a bad peer NI on one network moves traffic to another. Credits in use
//	          count, and not credits left, so that TCP and RDMA compete although their totals
//	          differ. A request counts against its peer NI until it is answered.
//	S26       A local NI whose link is down is never used.
//	S37       A given source must be ours and up. Its health does not matter.
//	S38       To a Multi-Rail peer, it sends to the best peer NI on its network.
//	S39       To any other peer, it sends to the NID named, and becomes the preferred NI if
//	          there is none.
//	S40       If the message is routed, it sends to the best gateway NI on its network.
//
// # Failures and resends
//
//	S1, S2, S3, S4  An address error, an unreachable host, a connect error and a rejected
//	          connection are each counted for the peer NI, and the message is resent.
//	S48       Over TCP those are a NID without a usable address, no route to the host, a
//	          refusal, reset or timeout while connecting, and a refused handshake.
//	S5        A resend after a peer NI's failure keeps its source.
//	S49       To a Multi-Rail peer it may change source and network, if no source was given
//	          and that source reaches no healthy peer NI that is untried.
//	S23       A peer NI that fails loses health, and a resend prefers another.
//	S24, S43  A local NI that fails loses health. The resend takes another, and keeps the
//	          peer NI if that is healthy.
//	S25       If no other local NI is healthy, the message fails.
//	S44       A resend avoids the NIs that it has tried, until it has tried them all.
//	S47       A resend never leaves a healthy preferred NI, and after S1 to S4 never moves
//	          the preference. A peer's only NI is retried while it is healthy.
//	S6        A failure of no known kind fails the message, and costs no health.
//	S27       A timeout in the backend's queue is a local failure. On a silent path it counts
//	          as S28, or a few dead peers would disable the local NI.
//	S28       A timeout with nothing acknowledged costs both ends health, subject to H5.
//	S29       A peer NI that acknowledges but makes no progress loses health.
//	S30       A message that may have arrived is not resent.
//	S50       A repeatable one is. Pings and pushes are repeatable.
//	S51       A message that waits on a failed path or a dead route moves to another, up to
//	          16 times, without using a resend.
//	S31       A request that gets no answer in time fails. Its next hop loses health only if
//	          nothing came from it meanwhile.
//	S32       Silence, FailoverDelay, LNDTimeout and TransactionTimeout follow in that order,
//	          and none is derived from another.
//	S33       Resends end with RetryCount, the operation's timeout or the last healthy path.
//	S34       The node keeps a message's buffers until the operation ends.
//	S35       Every type of message is resent, over one hop only. A router does not report a
//	          failure to the sender.
//
// # Health
//
//	H1        Each NI has a health from 0 to 1000, at first 1000, and a flag for being down.
//	H2        An NI is healthy if it is not down and has at least the threshold.
//	H3        An incident, such as one broken connection, costs the sensitivity once.
//	H4        An incident at full health never takes an NI below the threshold.
//	H5        A timeout of unknown cause costs the local NI health only if that received
//	          nothing meanwhile, and never makes a network's only NI unhealthy.
//	H6        A received message raises both ends by the sensitivity, and at least to the
//	          threshold. A completed write earns nothing.
//	H7        A path that is silent or below full health gets one probe at a time, at gaps
//	          that double from 100 ms to 5 s. A probe ignores dial back-off and costs no
//	          health. A peer is probed only if one of its NIs has been heard from.
//	H8        A peer's only NI gets first attempts while it is unhealthy, so that traffic can
//	          heal it. A link that comes up is probed at once.
//	H9        A sensitivity of zero freezes health. Down flags, silence and resends still work.
