<system version="1">
  <cpu host_hash="0x1b68786da1af4131" numaid="-1" affinity="" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:00:06.0" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe" link_width="16">
      <gpu dev="0" sm="90" rank="0" gdr="1" mlopart="-1"/>
    </pci>
    <pci busid="00aa:01:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic>
        <gin name="mlx5_1" dev="0" latency="0" speed="400000" port="1" guid="0x3ae6d94" maxconn="131072" gdr="1" net="0" gin="1"/>
        <rma name="mlx5_1" dev="0" latency="0" speed="400000" port="1" guid="0x3ae6d94" maxconn="131072" gdr="1" net="0" rma="1"/>
        <net name="mlx5_1" dev="0" latency="0" speed="400000" port="1" guid="0x3ae6d94" maxconn="131072" gdr="1" net="1"/>
      </nic>
    </pci>
    <pci busid="00aa:02:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
      <nic>
        <gin name="mlx5_10" dev="1" latency="0" speed="400000" port="1" guid="0x1000003ae6d94" maxconn="131072" gdr="1" net="0" gin="1"/>
        <rma name="mlx5_10" dev="1" latency="0" speed="400000" port="1" guid="0x1000003ae6d94" maxconn="131072" gdr="1" net="0" rma="1"/>
        <net name="mlx5_10" dev="1" latency="0" speed="400000" port="1" guid="0x1000003ae6d94" maxconn="131072" gdr="1" net="1"/>
      </nic>
    </pci>
  </cpu>
</system>
