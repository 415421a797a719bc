//go:build linux && !gords_portable

package trace

import (
	"encoding/binary"
	"errors"
	"reflect"
	"runtime"
	"unsafe"

	"github.com/cilium/ebpf/asm"
)

// Every program builds one record at the top of its stack, above scratch space.
const (
	recordSize = int32(unsafe.Sizeof(record{}))
	frameCount = 4 // the probed function and its callers
	scratch    = -recordSize - 8*frameCount

	// These registers survive calls to helpers.
	contextReg = asm.R6
	subjectReg = asm.R7

	exitLabel = "exit"
)

// slot returns the place on the stack, and the size, of a field of the record.
func slot(name string) (offset, size int32) {
	f, _ := reflect.TypeFor[record]().FieldByName(name)
	return int32(f.Offset) - recordSize, int32(f.Type.Size())
}

// assembler writes a program that copies fields of kernel structs into a
// record, filters it and sends it. The fields are those of its subject, a
// pointer among the probed function's arguments.
type assembler struct {
	layouts layouts
	maps    *maps
	// arguments holds the offsets of the first arguments in the context.
	arguments []int16
	code      asm.Instructions
	err       error
}

func newAssembler(l layouts, m *maps, p *probe) *assembler {
	a := &assembler{layouts: l, maps: m, arguments: []int16{0, 8, 16}}
	if p.function != "" {
		// A kprobe gets the registers, and ours use only the first argument.
		register := map[string]string{"amd64": "pt_regs.di", "arm64": "pt_regs.regs"}[runtime.GOARCH]
		if register == "" {
			a.err = errors.New("functions can be probed only on amd64 and arm64")
		}
		a.arguments = []int16{int16(a.find(register).offset)}
	}
	a.emit(asm.Mov.Reg(contextReg, asm.R1), asm.Mov.Imm(asm.R0, 0))
	for offset := scratch; offset < 0; offset += 8 {
		a.emit(asm.StoreMem(asm.RFP, int16(offset), asm.R0, asm.DWord))
	}
	a.emit(asm.Mov.Imm(asm.R0, int32(p.source)))
	a.store("Source", asm.R0)
	a.subject(0)
	return a
}

func (a *assembler) emit(code ...asm.Instruction) { a.code = append(a.code, code...) }

func (a *assembler) find(path string) field {
	f, err := a.layouts.find(path)
	if a.err == nil {
		a.err = err
	}
	return f
}

func (a *assembler) has(path string) bool {
	_, err := a.layouts.find(path)
	return err == nil
}

func width(size int32) asm.Size {
	return map[int32]asm.Size{1: asm.Byte, 2: asm.Half, 4: asm.Word, 8: asm.DWord}[size]
}

func (a *assembler) load(to asm.Register, name string) {
	offset, size := slot(name)
	a.emit(asm.LoadMem(to, asm.RFP, int16(offset), width(size)))
}

func (a *assembler) store(name string, from asm.Register) {
	offset, size := slot(name)
	a.emit(asm.StoreMem(asm.RFP, int16(offset), from, width(size)))
}

func (a *assembler) stackAddress(to asm.Register, offset int32) {
	a.emit(asm.Mov.Reg(to, asm.RFP), asm.Add.Imm(to, offset))
}

// subject makes argument n the subject.
func (a *assembler) subject(n int) {
	a.emit(asm.LoadMem(subjectReg, contextReg, a.arguments[n], asm.DWord))
}

// follow makes a pointer field of the subject the new subject.
func (a *assembler) follow(path string) {
	a.readField(scratch, 8, a.find(path))
	a.emit(asm.LoadMem(subjectReg, asm.RFP, int16(scratch), asm.DWord))
}

// copyArgument stores argument n in the record.
func (a *assembler) copyArgument(name string, n int) {
	a.emit(asm.LoadMem(asm.R0, contextReg, a.arguments[n], asm.DWord))
	a.store(name, asm.R0)
}

// copy stores a field of the subject in the record. Behind a nil pointer it
// finds zeros. A narrower field is extended, as our hosts are little-endian.
func (a *assembler) copy(name, path string) { a.copyFrom(name, path, 0) }

// copyFrom is like copy, but skips the field's first bytes.
func (a *assembler) copyFrom(name, path string, skip int32) {
	f := a.find(path)
	f.offset += skip
	offset, size := slot(name)
	a.readField(offset, min(size, f.size), f)
	if f.mask != 0 {
		a.load(asm.R0, name)
		a.emit(asm.And.Imm(asm.R0, f.mask))
		a.store(name, asm.R0)
	}
}

func (a *assembler) readField(to, size int32, f field) {
	read := func(to, size, offset int32) {
		a.stackAddress(asm.R1, to)
		a.emit(asm.Mov.Imm(asm.R2, size), asm.Add.Imm(asm.R3, offset), asm.FnProbeReadKernel.Call())
	}
	a.emit(asm.Mov.Reg(asm.R3, subjectReg))
	for _, offset := range f.pointers {
		read(scratch, 8, offset)
		a.emit(asm.LoadMem(asm.R3, asm.RFP, int16(scratch), asm.DWord))
	}
	read(to, size, f.offset)
}

// require ends the program unless a field of the record has the given value.
func (a *assembler) require(name string, value uint32) {
	a.load(asm.R0, name)
	a.emit(asm.JNE.Imm32(asm.R0, int32(value), exitLabel))
}

// requirePort ends the program unless one end of the link has one of ports.
func (a *assembler) requirePort(ports []uint16) {
	const label = "port matches"
	a.load(asm.R1, "LocalPort")
	a.load(asm.R2, "RemotePort")
	for _, port := range ports {
		loaded := int32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port)))
		a.emit(asm.JEq.Imm(asm.R1, loaded, label), asm.JEq.Imm(asm.R2, loaded, label))
	}
	a.emit(asm.Ja.Label(exitLabel), asm.Mov.Imm(asm.R0, 0).WithSymbol(label))
}

// copyCallers has the kernel name the probed function's callers, which spares
// us the privilege of reading its symbol table.
func (a *assembler) copyCallers() {
	a.emit(asm.Mov.Reg(asm.R1, contextReg))
	a.stackAddress(asm.R2, scratch)
	a.emit(asm.Mov.Imm(asm.R3, 8*frameCount), asm.Mov.Imm(asm.R4, 0), asm.FnGetStack.Call())

	offset, size := slot("Callers")
	a.stackAddress(asm.R1, offset)
	a.emit(asm.Mov.Imm(asm.R2, size), asm.LoadMapValue(asm.R3, a.maps.format.FD(), 0))
	a.stackAddress(asm.R4, scratch+8)
	a.emit(asm.Mov.Imm(asm.R5, 8*(frameCount-1)), asm.FnSnprintf.Call())
}

// finish sends the record, or counts it as lost, and returns the program.
func (a *assembler) finish() (asm.Instructions, error) {
	a.emit(asm.FnKtimeGetNs.Call())
	a.store("Time", asm.R0)
	a.emit(asm.LoadMapPtr(asm.R1, a.maps.records.FD()))
	a.stackAddress(asm.R2, -recordSize)
	a.emit(
		asm.Mov.Imm(asm.R3, recordSize), asm.Mov.Imm(asm.R4, 0), asm.FnRingbufOutput.Call(),
		asm.JEq.Imm(asm.R0, 0, exitLabel),
		asm.LoadMapValue(asm.R1, a.maps.lost.FD(), 0), asm.Mov.Imm(asm.R2, 1), asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, 0).WithSymbol(exitLabel), asm.Return(),
	)
	return a.code, a.err
}
