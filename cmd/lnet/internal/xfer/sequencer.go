package xfer

// A sequencer puts numbered items in order, within a sliding window.
type sequencer[T any] struct {
	width int
	done  uint64 // items that the owner has finished with, which moves the window
	next  uint64 // the number that pop returns next
	early map[uint64]T
}

// limit returns the first number beyond the window.
func (s *sequencer[T]) limit() uint64 { return s.done + uint64(s.width) }

// add keeps item, unless it is a repeat or lies beyond the window.
func (s *sequencer[T]) add(number uint64, item T) bool {
	if _, repeat := s.early[number]; repeat || number < s.next || number >= s.limit() {
		return false
	}
	if s.early == nil {
		s.early = map[uint64]T{}
	}
	s.early[number] = item
	return true
}

// pop returns the next item in order, if it has come.
func (s *sequencer[T]) pop() (T, bool) {
	item, ok := s.early[s.next]
	if ok {
		delete(s.early, s.next)
		s.next++
	}
	return item, ok
}
