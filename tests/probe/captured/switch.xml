<system version="1">
  <cpu host_hash="0x2642738b31ec009f" numaid="-1" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="00aa:01:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic>
        <net name="mlx5_1" dev="1" latency="0" speed="400000" port="1" guid="0x3ae6d94" maxconn="131072" gdr="1"/>
      </nic>
    </pci>
    <pci busid="00aa:03:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic>
        <net name="mlx5_0" dev="0" latency="0" speed="100000" port="1" guid="0x2000003ae6d94" maxconn="131072" gdr="1"/>
      </nic>
    </pci>
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:00:06.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe" link_width="0">
        <gpu dev="0" sm="90" rank="0" gdr="1"/>
      </pci>
      <pci busid="00aa:02:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_10" dev="2" latency="0" speed="400000" port="1" guid="0x1000003ae6d94" maxconn="131072" gdr="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
</system>
